"""Exports of kernels with functions, block lists, dropout and added gradients, run on the stand-in driver."""

import json
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

import flashgen
from flashgen import checking, cli
from tests.export.exported import Library, gcc, run
from tests.export.recorder import Recorder, launcher, with_addresses
from tests.standin import environment_for_c, on_standin

MMA, WGMMA = "family=mma,block_m=32,block_n=32", "family=wgmma,block_m=64,block_n=64"
BATCH, HEADS, QUERIES, KEYS = 2, 2, 37, 70
FUNCTIONS = """
import numpy as np

def make(rows, factor, width):
    random = np.random.default_rng(rows)
    table, gain = random.normal(size=(2, rows)).astype(np.float32), np.array(0.5)
    ids = np.arange(10 * rows) // 50

    def score_mod(score, b, h, q_idx, kv_idx):
        return score * factor + table[h, q_idx - kv_idx] * gain

    def mask_mod(b, h, q_idx, kv_idx):
        return (ids[q_idx] == ids[kv_idx]) & (kv_idx - q_idx < width)

    return score_mod, mask_mod

score_mod, mask_mod = make(5, 0.7, 11)
"""


def exported(folder, options):
    """Returns the library, the same kernel in Python, and other functions of the same form."""
    checking.verify = lambda *given: checking.Verdict(True, "full", "hardware")
    (folder / "mine.py").write_text(FUNCTIONS)
    functions = f"--score-mod {folder}/mine.py:score_mod --mask-mod {folder}/mine.py:mask_mod"
    line = f"export --name attn -o {folder} --heads 2 --kv-heads 1 --seqlen 64 --head-dim 16 {functions} {options}"
    assert cli.run(line.split()) == 0
    library = Library(folder, "attn")
    assert library.load() == "OK", library.error
    about = json.loads((folder / "attn.flashgen.json").read_text())
    kernel = flashgen.load(flashgen.Problem(**about["problem"]), config=about["config"])
    score_mod, mask_mod = runpy.run_path(str(folder / "mine.py"))["make"](9, 0.3, 23)
    return library, kernel, {"score_mod": score_mod, "mask_mod": mask_mod}


def call_c(library, values, outputs, **fields):
    """Returns the outputs, which start as NaN. `values` has arrays and numbers."""
    from tests.standin.arrays import Array

    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    for name, array in arrays.items():
        fields |= {f"{name}_size{axis}": size for axis, size in enumerate(array.shape) if "_array" in name}
    sizes = {"batch": BATCH, "seqlen_q": QUERIES, "seqlen_k": KEYS}
    args = library.args(**sizes | fields, **{name: values[name] for name in values.keys() - arrays.keys()})
    arrays |= {name: np.full_like(like, np.nan) for name, like in outputs.items()}
    held = {name: Array.of(np.atleast_1d(array)) for name, array in arrays.items()}
    for name, array in held.items():
        setattr(args, name, array.address)
    args.workspace_bytes = library.workspace_bytes(args)
    workspace = Array.allocate((args.workspace_bytes,), np.uint8)
    args.workspace = workspace.address
    workspace.context.finish()
    assert library.run(args) == "OK", library.error
    workspace.context.finish()
    return {name: held[name].read().reshape(like.shape) for name, like in outputs.items()}


def inputs(functions):
    random = np.random.default_rng(0)
    shapes = {"q": (QUERIES, HEADS), "k": (KEYS, 1), "v": (KEYS, 1)}
    tensors = {name: random.normal(size=(BATCH, *shape, 16)).astype(np.float16) for name, shape in shapes.items()}
    captured = flashgen.Problem(heads=1, seqlen_q=1, head_dim=16, **functions).captured
    return tensors, {**tensors, **captured, "seed": np.array([2**40 + 7]), "dropout": 0.25}


def block_lists():
    """Each sequence has its own, in blocks of 16 x 24."""
    indices = np.broadcast_to(np.array([[[[1, 0]]], [[[0, 2]]]], np.int32), (BATCH, 1, 3, 2)).copy()
    counts = np.array([[[2, 1, 2]], [[1, 0, 2]]], np.int32)
    full = {"full_kv_num_blocks": np.array([[[1, 0, 0]], [[0, 0, 0]]], np.int32), "full_kv_indices": indices * 0 + 2}
    return {"kv_num_blocks": counts, "kv_indices": indices, **full}


@pytest.mark.parametrize(("pins", "gpu"), [(MMA, "a100"), pytest.param(WGMMA, "h100", marks=pytest.mark.slow)])
def test_other_captured_values_lists_and_seeds_give_pythons_bits(pins, gpu, tmp_path):
    (forward_on_h100 if gpu == "h100" else forward_on_a100)(pins=pins, tmp_path=tmp_path)
    gcc("-o", tmp_path / "example", tmp_path / "attn_example.c", tmp_path / "attn.c")
    assert "lse:" in run(tmp_path / "example", env=environment_for_c(gpu=gpu))


def forward(pins, tmp_path):
    library, kernel, functions = exported(tmp_path, f"--block-mask --dropout 0.1 --set {pins}")
    defaults = library.args()
    assert (defaults.score_scalar0, defaults.mask_scalar0, defaults.score_array0_size1) == (0.7, 11, 5)
    (tensors, values), lists = inputs(functions), block_lists()
    block_mask = SimpleNamespace(**lists, BLOCK_SIZE=(16, 24), seq_lengths=None, mask_mod=None)
    options = {"block_mask": block_mask, "dropout": 0.25, "seed": 2**40 + 7, "return_lse": True}
    expected = dict(zip(("o", "lse"), kernel(*tensors.values(), **functions, **options), strict=True))
    fields = {"list_batch": BATCH, "list_rows": 3, "list_width": 2, "block_size_q": 16, "block_size_kv": 24}
    for name, found in call_c(library, values | lists, expected, **fields).items():
        assert found.tobytes() == expected[name].tobytes() and found.any(), name


@on_standin(gpu="a100")
def forward_on_a100(pins, tmp_path):
    forward(pins, tmp_path)


@on_standin(gpu="h100")
def forward_on_h100(pins, tmp_path):
    forward(pins, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("pins", [MMA, WGMMA, "family=simt"])
@on_standin(gpu="h100")
def test_the_added_gradients_are_pythons_and_are_zero_without_keys(pins, tmp_path):
    switches = "--mask bias --dense-mask --alibi --backward --bias-grad --alibi-grad --captured-grad"
    library, kernel, functions = exported(tmp_path, f"{switches} --dropout 0.1 --set {pins}")
    (tensors, values), random = inputs(functions), np.random.default_rng(1)
    bias = random.normal(size=(1, HEADS, QUERIES, KEYS)).astype(np.float32)
    out, dout = random.normal(size=(2, *tensors["q"].shape)).astype(np.float16)
    lse, slopes = np.full((BATCH, HEADS, QUERIES), 3, np.float32), np.float32([0.1, 0.02])
    options = {"mask": bias, "alibi_slopes": slopes, "dropout": 0.25, "seed": 2**40 + 7}
    gradients = kernel(dout, *tensors.values(), out, lse, **functions, **options)
    expected = {"dq": gradients.dq, "dk": gradients.dk, "dv": gradients.dv, "dmask": gradients.dbias}
    expected |= {
        "dslopes": gradients.dalibi_slopes,
        **{f"dscore_array{i}": x for i, x in enumerate(gradients.captured)},
    }
    values |= {"o": out, "dout": dout, "lse": lse, "mask": bias.repeat(BATCH, 0), "slopes": np.tile(slopes, (BATCH, 1))}
    fields = {"dmask_sums_batch": True, "dslopes_sums_batch": True}
    for name, found in call_c(library, values, expected, **fields).items():
        assert found.any(), name
        np.testing.assert_allclose(found, expected[name], rtol=2e-3, atol=1e-4, err_msg=name)  # in another order

    summed = {name: expected[name] for name in expected.keys() - {"dq", "dk", "dv"}}
    assert not any(found.any() for found in call_c(library, values, summed, batch=0, **fields).values())
    assert library.workspace_bytes(library.args(deterministic=True)) != 0 and "no fixed order" in library.error
    gcc("-o", tmp_path / "example", tmp_path / "attn_example.c", tmp_path / "attn.c")
    assert "dmask:" in run(tmp_path / "example", env=environment_for_c(gpu="h100"))


@on_standin(gpu="a100")
def test_a_bad_argument_of_these_features_is_named_and_queues_nothing(tmp_path):
    recorder, names = Recorder(), {}
    exec(FUNCTIONS, names)
    functions = {name: names[name] for name in ("score_mod", "mask_mod")}
    *_, library = launcher(tmp_path, **functions, block_mask=True, dropout=0.1)
    assert library.load() == "OK"
    for field, value, status, words in [
        ("dropout", 1.5, "ARGUMENT", "dropout is 1.5: it must be from 0 to 1"),
        ("score_array0_size1", 0, "ARGUMENT", "score_array0_size1 is 0"),
        ("mask_scalar0", 2**31, "ARGUMENT", "mask_scalar0 is 2147483648"),
        ("block_size_q", 0, "ARGUMENT", "block_size_q is 0"),
        ("list_heads", 3, "ARGUMENT", "list_heads is 3: it must be 1 or 4"),
        ("seqlen_q", 129, "ARGUMENT", "list_rows is 1, but the queries need it to be 2"),
        ("seqlen_k", 2**24 + 1, "TOO_LARGE", "indices go to 16777216"),
        ("score_array1", None, "NULL_POINTER", "score_array1 is NULL"),
        ("mask_array0", 2**40 + 4, "LAYOUT", "mask_array0 must be aligned to 8 bytes"),
        ("seed", None, "NULL_POINTER", "seed is NULL"),
        ("full_kv_indices", None, "NULL_POINTER", "full_kv_indices is NULL"),
    ]:
        args = with_addresses(library, library.args())
        setattr(args, field, value)
        assert (library.run(args), words in library.error) == (status, True), (field, library.error)
        assert recorder.take() == []
