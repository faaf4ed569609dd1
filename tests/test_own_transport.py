"""The transport of docs/communication.md, as a user would write and check it."""

import re
from pathlib import Path

import pytest
import torch

import gnnscatter as gs

PAGE = (Path(__file__).parents[1] / "docs/communication.md").read_text()
(EXAMPLE,) = (b for b in re.findall(r"```python\n(.*?)```", PAGE, re.S) if "class Padded" in b)


def _conforms(mesh, flaw):
    page = {"__name__": "example"}
    exec(EXAMPLE, page)

    class Reversed(page["Padded"]):
        def wait(self):
            return super().wait().flip(0)

    gs.transport.register_transport("reversed", Reversed)
    device = mesh.device
    gs.shutdown()
    mesh = gs.init(backend=flaw or "padded", device=device)
    assert mesh.backend == (flaw or "padded")
    try:
        gs.testing.check_transport(mesh, rounds=12)
    except (AssertionError, gs.RankFailure) as error:
        return repr(error)
    finally:
        gs.shutdown()


def test_a_registered_transport_passes_and_a_wrong_one_fails(pool):
    assert pool.run(_conforms, 3, None) == [None] * 3
    pool.job = None
    errors = pool.run(_conforms, 3, "reversed")
    pool.job = None
    assert any(re.match(r"AssertionError.*gather by a plan in round 0", e) for e in errors), errors


def _conforms_in_pieces(mesh):
    """A transport may ask for any rows of the outbox, which can cut a float32 sum of halves."""
    page = {"__name__": "example"}
    exec(EXAMPLE, page)

    class InPieces(page["Padded"]):
        def start(self, route, outgoing):
            def write(out, first):
                for at in range(0, len(out), 3):
                    outgoing.write(out[at : at + 3], first + at)

            super().start(route, outgoing._replace(write=write))

    gs.transport.register_transport("in pieces", InPieces)
    gs.shutdown()
    mesh = gs.init(backend="in pieces", device=mesh.device)
    gs.testing.check_transport(mesh, rounds=9)


def test_an_outbox_can_be_written_in_any_pieces(pool):
    pool.run(_conforms_in_pieces, 3, backend="torch")
    pool.job = None


def _one_at_a_time(mesh):
    page, calls = {"__name__": "example"}, []
    exec(EXAMPLE, page)

    class Watched(page["Padded"]):
        def start(self, route, outgoing):
            calls.append("start")
            super().start(route, outgoing)

        def wait(self):
            calls.append("wait")
            return super().wait()

    gs.transport.register_transport("watched", Watched)
    gs.shutdown()
    mesh = gs.init(backend="watched", device=mesh.device)
    x, plan = torch.tensor([1.0 + mesh.rank]), gs.Plan(torch.arange(2), gs.Partition([1, 1]))
    handles = [gs.dist_gather(x.to(mesh.device) * k, plan, async_op=True) for k in (1, 2, 3)]
    assert calls == ["start", "wait", "start", "wait", "start"]
    gs.comm.barrier()
    assert calls == ["start", "wait"] * 3
    for k in (2, 3, 1) if mesh.rank else (3, 1, 2):
        assert handles[k - 1].wait().tolist() == [k, 2 * k]
    assert len(calls) == 6


def test_a_registered_transport_sees_one_exchange_at_a_time(pool):
    pool.run(_one_at_a_time, 2, backend="torch")
    pool.job = None


def test_bad_registrations():
    with pytest.raises(ValueError, match="other than auto"):
        gs.transport.register_transport("shm", gs.transport.Transport)
    with pytest.raises(TypeError, match="factory"):
        gs.transport.register_transport("mine", "text")
