"""K and V in one buffer: V as the first columns of K, and the two side by side."""

from tests.export.recorder import Recorder, launcher, with_addresses
from tests.standin import on_standin


@on_standin(gpu="h100")
def test_a_shared_kv_export_refuses_a_v_that_is_not_k(tmp_path):
    recorder = Recorder()
    *_, library = launcher(tmp_path, "h100", batch=2, kvcache=True, value_dim=32, shared_kv=True)
    assert library.load() == "OK"

    def shared(**sizes):
        args = with_addresses(library, library.args(**sizes))
        args.v, args.new_v = args.k, args.new_k
        return args

    args = shared()
    args.new_v = None  # it has no rows
    assert library.run(args) == library.run(shared(appended=1)) == "OK" and recorder.take()
    for name, whole in ("v", "k"), ("new_v", "new_k"):
        moved, narrower = shared(appended=2), shared(appended=2)
        setattr(moved, name, getattr(moved, name) + 64)
        getattr(narrower, f"{name}_stride").head = 32
        for args in moved, narrower:
            assert library.run(args) == "LAYOUT" and f"{name} must have {whole}'s address" in library.error
        assert library.workspace_bytes(narrower) == "LAYOUT" and recorder.take() == []


@on_standin(gpu="h100")
def test_an_append_takes_caches_that_interleave_unless_a_slot_collides_with_itself(tmp_path):
    Recorder()
    *_, library = launcher(tmp_path, "h100", batch=2, kvcache=True, page_size=16)
    assert library.load() == "OK"
    head, page = 2 * 64, 2 * 16 * 2 * 64  # in bytes
    for offset, v_rows, status in (page, 1, "OK"), (2 * head, 1, "OK"), (head, 1, "LAYOUT"), (page, 2, "LAYOUT"):
        args = with_addresses(library, library.args(appended=1))
        args.k, args.v, args.workspace_bytes = 2**39, 2**39 + offset, 2**30
        args.v_stride.row *= v_rows
        args.v_stride.batch *= v_rows
        assert library.run(args) == status, (offset, v_rows, library.error)
