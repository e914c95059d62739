"""Exporting a cache, and merging one into another."""

import hashlib
import json
import random
import stat
import warnings
import zipfile

import pytest

from flashgen.cache import Cache, bundles, files
from flashgen.cache.bundles import MANIFEST, export_bundle, import_bundle
from flashgen.checking import CHECK_VERSION
from flashgen.errors import ArgumentError, CacheError, FlashgenWarning
from flashgen.gpus import GPUS
from tests.cache.records import GPU, PROBLEM, empty_caches, fill, only, snapshot, truncate, winner

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    return empty_caches(tmp_path, monkeypatch)[0]


@pytest.fixture
def ours(theirs, tmp_path):
    return Cache(tmp_path / "ours")


@pytest.fixture
def bundle(tmp_path):
    return tmp_path / "bundle.zip"


@pytest.fixture
def move(theirs, ours, bundle):
    def moved(**options):
        export_bundle(theirs.path, bundle)
        return import_bundle(ours.path, bundle, **options)

    return moved


def test_a_bundle_carries_the_caches_own_files_and_no_others(theirs, ours, bundle, move):
    fill(theirs)
    fill(theirs, GPUS["h100"], origin="estimated")
    own = snapshot(theirs.path)
    for name in ("notes.txt", "kernels/mine.cu", f"winners/{GPU.model}/notes.json", f"kernels/.{'0' * 32}.tmp"):
        (theirs.path / name).write_text("private")
    assert move() == {part: {"added": 2} for part in ("kernels", "checks", "trials", "winners")} | {"problems": {}}
    first = bundle.read_bytes()
    assert [fates for fates in move().values() if fates] == [{"present": 2}] * 4
    assert json.loads(zipfile.ZipFile(bundle).read(MANIFEST))["format"] == 1
    assert snapshot(ours.path) == own and bundle.read_bytes() == first


def test_either_end_can_take_one_gpu_model(theirs, ours, bundle, move):
    fill(theirs)
    own = snapshot(theirs.path)
    fill(theirs, GPUS["t4"])
    move(gpu=GPU)
    export_bundle(theirs.path, bundle, GPU)
    assert snapshot(ours.path) == own and set(zipfile.ZipFile(bundle).namelist()) == {*own, MANIFEST}


def test_a_winners_kernel_goes_along_even_if_it_came_with_the_package(theirs, ours, move, tmp_path):
    shipped = Cache(tmp_path / "shipped")
    binary = fill(shipped)
    fill(shipped, block_n=16)
    theirs.store_winner(winner(cubin_sha256=binary.checksum))
    move()
    assert only(ours.path, "*.cubin").read_bytes() == binary.cubin


def test_an_estimate_never_replaces_a_measurement(theirs, ours, move):
    fill(theirs, origin="estimated", trials=99)
    ours.store_winner(winner())
    move(replace=True)
    assert ours.winners_for(PROBLEM, GPU)[0] == winner()


@pytest.mark.parametrize(
    ("trials", "replace", "fate"), [(5, False, "kept"), (6, False, "replaced"), (1, True, "replaced")]
)
def test_of_two_measurements_the_longer_search_stands(theirs, ours, move, trials, replace, fate):
    fill(theirs, trials=trials, time_ms=0.5)
    fill(ours)
    assert move(replace=replace)["winners"] == {fate: 1}
    assert ours.winners_for(PROBLEM, GPU)[0].time_ms == (1.0 if fate == "kept" else 0.5)
    assert [trial.time_ms for trial in ours.trial_log(PROBLEM, GPU, "hardware").read()] == [1.0]


def test_a_record_of_a_newer_format_is_left_untouched(theirs, ours, move):
    fill(theirs)
    ours.store_winner(winner())
    only(ours.path, "*.json").write_text('{"format": 3}')
    with pytest.warns(FlashgenWarning, match="newer flashgen"):
        assert move(replace=True)["winners"] == {"skipped": 1}
    assert only(ours.path, "*.json").read_text() == '{"format": 3}'


def test_import_mends_damage_and_adds_new_trials(theirs, ours, move):
    fill(theirs)
    fill(ours, block_n=16)
    fill(ours)
    whole = snapshot(theirs.path)
    for name in whole:
        if not name.endswith(".cu"):
            truncate(ours.path / name)
    fill(theirs, block_n=64, origin="estimated")
    move()
    assert all((ours.path / name).read_bytes() == data for name, data in whole.items() if "trials" not in name)
    assert [trial.config["block_n"] for trial in ours.trial_log(PROBLEM, GPU, "hardware").read()] == [16, 32, 64]


@pytest.mark.parametrize(("failed_in", "gate", "passed"), [(0, 0, False), (1, 0, False), (0, -1, True), (1, -1, True)])
def test_a_failed_check_outweighs_a_pass_unless_its_gate_is_older(theirs, ours, move, failed_in, gate, passed):
    binary, _ = fill(theirs), fill(ours)
    failure = {"passed": False, "level": "short", "gate": CHECK_VERSION + gate}
    (theirs, ours)[failed_in].store_check(binary, GPU, "hardware", failure)
    move()
    assert ours.check(binary, GPU, "hardware")["passed"] == passed


def test_a_disk_that_fills_leaves_no_record_without_its_cubin(theirs, ours, move, monkeypatch):
    fill(theirs)
    publish, room = files.publish, iter([True] * 4)
    monkeypatch.setattr(files, "publish", lambda *given: next(room, False) and publish(*given))
    with pytest.raises(CacheError, match="cannot be written"):
        move()
    assert sorted(name.rpartition(".")[2] for name in snapshot(ours.path)) == ["cu", "cubin", "meta", "ptx"]


def test_a_failed_export_leaves_the_old_file(theirs, bundle, monkeypatch, tmp_path):
    bundle.write_text("PK, and cut short")
    with pytest.raises(CacheError, match="nothing to export"):
        export_bundle(theirs.path, bundle)
    fill(theirs)
    before = snapshot(tmp_path)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(CacheError, match="No space left"):
        export_bundle(theirs.path, bundle)
    with pytest.raises(ArgumentError, match="not a file"):
        export_bundle(theirs.path, tmp_path)
    assert snapshot(tmp_path) == before and bundle.read_text() == "PK, and cut short"


def test_export_replaces_only_a_bundle(theirs, bundle, tmp_path):
    fill(theirs)
    notes, project = tmp_path / "notes.txt", tmp_path / "project.zip"
    notes.write_text("mine")
    with zipfile.ZipFile(project, "w") as archive:
        archive.write(notes)
    before = snapshot(tmp_path)
    for path in notes, project:
        with pytest.raises(ArgumentError, match="is not a bundle"):
            export_bundle(theirs.path, path)
    assert snapshot(tmp_path) == before
    bundle.touch()
    assert export_bundle(theirs.path, bundle) == export_bundle(theirs.path, bundle)


@pytest.mark.parametrize(
    ("top", "slash", "extras"),
    [
        ("kernels/", "/", ["kernels/", "kernels/.DS_Store", "__MACOSX/", f"__MACOSX/kernels/._{MANIFEST}"]),
        ("my kernels/", "\\", ["my kernels/winners/", "my kernels/Thumbs.db"]),
        ("./", "/", ["./", "./kernels/", "./._kernels"]),
        ("home/me/kernels/", "/", ["home/", "home/me/"]),
    ],
    ids=["finder", "powershell", "bsdtar", "zip"],
)
def test_a_bundle_that_was_zipped_again_imports(theirs, ours, bundle, tmp_path, top, slash, extras):
    fill(theirs)
    export_bundle(theirs.path, bundle)
    with zipfile.ZipFile(bundle) as archive, zipfile.ZipFile(tmp_path / "again.zip", "w") as again:
        for name, data in [
            *((name, b"") for name in extras),
            *((top + n, archive.read(n)) for n in archive.namelist()),
        ]:
            again.writestr(name.replace("/", slash), data)
    import_bundle(ours.path, tmp_path / "again.zip")
    assert snapshot(ours.path) == snapshot(theirs.path)


def test_a_bundle_in_a_zip_or_unpacked_gets_its_remedy(theirs, ours, bundle, tmp_path):
    fill(theirs)
    export_bundle(theirs.path, bundle)
    with zipfile.ZipFile(tmp_path / "artifact.zip", "w") as outer, zipfile.ZipFile(bundle) as archive:
        outer.write(bundle, bundle.name)
        archive.extractall(tmp_path / "unpacked")
    with pytest.raises(CacheError, match="unzip it, and import 'bundle"):
        import_bundle(ours.path, tmp_path / "artifact.zip")
    with pytest.raises(ArgumentError, match="zip the folder"):
        import_bundle(ours.path, tmp_path / "unpacked")


def test_export_leaves_a_damaged_kernel_out_and_says_so(theirs, ours, move):
    fill(theirs)
    truncate(only(theirs.path, "*.cubin"))
    with pytest.warns(FlashgenWarning, match="damaged and is left out"):
        assert move()["kernels"] == {}


def write(bundle, members, manifest=None, method=zipfile.ZIP_DEFLATED):
    """An archive of (name or ZipInfo, bytes), whose manifest is true unless one is given."""
    sums = {getattr(name, "filename", name): hashlib.sha256(data).hexdigest() for name, data in members}
    with zipfile.ZipFile(bundle, "w", method) as archive, warnings.catch_warnings(action="ignore"):
        for name, data in [*members, (MANIFEST, json.dumps({"format": 1, "sha256": sums} | (manifest or {})))]:
            archive.writestr(name, data)


def changed(members, ending, change):
    return [(name, change(data) if name.endswith(ending) else data) for name, data in members]


def link(name):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


OUTSIDE = "../escaped", "kernels/../../escaped", "kernels\\..\\..\\escaped", "C:/escaped", "./../escaped"
BAD = {
    **{name: ("leads outside", lambda path, good, name=name: write(path, [*good, (name, b"")])) for name in OUTSIDE},
    "absolute": ("leads outside", lambda path, good: write(path, [*good, (str(path.with_name("escaped")), b"")])),
    "link": ("as a link", lambda path, good: write(path, [*good[1:], (link(good[0][0]), b"../../escaped")])),
    "duplicate": ("twice", lambda path, good: write(path, [*good, good[0]])),
    "foreign": ("no file of a cache", lambda path, good: write(path, [*good, ("kernels/run.py", b"")])),
    "lzma": ("other than deflate", lambda path, good: write(path, good, method=zipfile.ZIP_LZMA)),
    "newer": ("newer flashgen", lambda path, good: write(path, good, {"format": 3})),
    "manifest": ("cannot be read", lambda path, good: write(path, good, {"sha256": 3})),
    "unlisted": ("manifest differ", lambda path, good: write(path, good, {"sha256": {}})),
    "checksum": ("its checksum", lambda path, good: write(path, good, {"sha256": dict.fromkeys(dict(good), "0")})),
    "cubin": ("fails its checksums", lambda path, good: write(path, changed(good, ".cubin", bytes.upper))),
    "no ptx": ("lacks a file", lambda path, good: write(path, [item for item in good if ".ptx" not in item[0]])),
    "record": ("not the record", lambda path, good: write(path, changed(good, ".json", lambda data: data[:-9]))),
    "disguise": (
        "not the record",
        lambda path, good: write(path, changed(good, ".json", lambda data: data.replace(b"measured", b"estimated"))),
    ),
    "large": ("more than 1 MiB", lambda path, good: write(path, changed(good, ".jsonl", lambda data: bytes(2**20)))),
    "other zip": (f"no {MANIFEST}", lambda path, good: zipfile.ZipFile(path, "w").close()),
    "no zip": ("cannot be unpacked", lambda path, good: path.write_text("text")),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_archive_changes_nothing(theirs, ours, bundle, tmp_path, fault):
    fill(theirs, trials=99)
    fill(ours, block_n=16)
    words, spoil = BAD[fault]
    spoil(bundle, list(snapshot(theirs.path).items()))
    before = snapshot(tmp_path)
    with pytest.raises(CacheError, match=f"nothing was imported.*{words}"):
        import_bundle(ours.path, bundle, max_bytes=2**20)
    assert snapshot(tmp_path) == before


def test_the_limit_counts_real_bytes_whatever_the_archive_states(theirs, ours, bundle, monkeypatch):
    fill(theirs)
    export_bundle(theirs.path, bundle)
    size = sum(entry.file_size for entry in zipfile.ZipFile(bundle).infolist())
    with pytest.raises(CacheError, match="raise --max-mib"):
        import_bundle(ours.path, bundle, max_bytes=size - 1)
    with monkeypatch.context() as patch, pytest.raises(CacheError, match="larger than any file"):
        patch.setattr(bundles, "MAX_FILE_BYTES", 2000)
        import_bundle(ours.path, bundle)
    assert import_bundle(ours.path, bundle, max_bytes=size)["winners"] == {"added": 1}

    write(bundle, changed(snapshot(theirs.path).items(), ".jsonl", lambda data: bytes(2**21)))
    bundle.write_bytes(bundle.read_bytes().replace((2**21).to_bytes(4, "little"), (9).to_bytes(4, "little")))
    with pytest.raises(CacheError, match="nothing was imported"):
        import_bundle(ours.path, bundle, max_bytes=2**20)


def test_random_damage_is_refused_or_harmless(theirs, bundle, tmp_path):
    fill(theirs)
    export_bundle(theirs.path, bundle)
    whole, chance, refused = bundle.read_bytes(), random.Random(0), 0
    for attempt in range(120):
        data, root = bytearray(whole), tmp_path / str(attempt)
        data[chance.randrange(-1200, 200)] ^= 1 << chance.randrange(8)  # mostly in the directory, at the end
        bundle.write_bytes(data if attempt % 10 else whole[: chance.randrange(len(whole))])
        try:
            import_bundle(root, bundle)
            assert snapshot(root) == snapshot(theirs.path)
        except CacheError:
            refused += 1
            assert not root.exists()
    assert refused > 60
