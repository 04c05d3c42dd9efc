"""`tensorlane.ray`, between real Ray actors."""

import os
import time
from pathlib import Path

import pytest
import ray
import torch
from ray.experimental import set_target_for_ref

import tensorlane.ray

# Seconds that only a hang reaches.
PATIENCE = 240


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Actors import this file, and Ray keeps a token in the home folder.
        patch.setenv("PYTHONPATH", str(Path(__file__).parent))
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        ray.init(num_cpus=4, include_dashboard=False, object_store_memory=200 << 20)
        yield
        ray.shutdown()


def sample(seed):
    torch.manual_seed(seed)
    return {
        "large": torch.randn(2048, 1024),
        "strided": torch.randn(5, 7).t(),
        "others": [torch.randn(3).to(torch.bfloat16), torch.tensor(True), torch.zeros(0, 4)],
        "step": seed,
    }


@ray.remote
class Actor:
    @ray.method(tensor_transport="tensorlane")
    def make(self, seed):
        return sample(seed)

    @ray.method(tensor_transport="tensorlane")
    def give(self, value):
        return value

    def check(self, given, seed):
        torch.testing.assert_close(given, sample(seed), rtol=0, atol=0)
        return True

    def check_put(self, refs, seed):
        return self.check(ray.get(refs[0]), seed)

    def pid(self):
        return os.getpid()

    def worlds(self):
        """The bytes of registered memory that each of its worlds has in use."""
        manager = ray.experimental.rdt.util.get_tensor_transport_manager("TENSORLANE")
        return [it.counters()["arena.in_use"] for it in manager._worlds.values()]


def get(ref):
    return ray.get(ref, timeout=PATIENCE)


def eventually(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.1)


def test_tensors_go_between_actors_and_to_and_from_the_driver():
    first, second, third = (Actor.remote() for _ in range(3))
    made = first.make.remote(1)
    assert get([it.check.remote(made, 1) for it in (first, second, third)]) == [True] * 3
    assert get(first.check.remote(second.give.remote(made), 1))
    assert get(third.worlds.remote()), "the tensors did not come by tensorlane"
    torch.testing.assert_close(get(made), sample(1), rtol=0, atol=0)
    assert get(first.give.remote("no tensor")) == "no tensor"
    put = ray.put(sample(2), _tensor_transport=tensorlane.ray.NAME)
    assert get(second.check_put.remote([put], 2))


def test_a_tensor_lands_in_the_callers_buffer():
    actor = Actor.remote()
    ref = actor.give.remote(torch.arange(6.0))
    target = torch.zeros(6)
    set_target_for_ref(ref, [target])
    assert get(ref).data_ptr() == target.data_ptr() and target.tolist() == [0, 1, 2, 3, 4, 5]


def test_an_object_is_freed_with_its_last_reference():
    source, reader = Actor.remote(), Actor.remote()
    for seed in range(5):
        assert get(reader.check.remote(source.make.remote(seed), seed))
    eventually(lambda: get(source.worlds.remote()) == [0])


def test_a_source_that_ray_restarts_gives_tensors_again():
    # It is pickled by value, so its process does not import this file.
    @ray.remote(max_restarts=1, max_task_retries=-1)
    class Restarting:
        def __init__(self):
            import tensorlane.ray  # noqa: F401

        @ray.method(tensor_transport="tensorlane")
        def make(self):
            return torch.tensor(os.getpid())

    source = Restarting.remote()
    pid = get(source.make.remote()).item()
    ray.kill(source, no_restart=False)
    eventually(lambda: not Path(f"/proc/{pid}").exists())
    assert get(source.make.remote()).item() != pid


def test_a_dead_source_is_an_error_and_its_reader_goes_on():
    source, reader = Actor.remote(), Actor.remote()
    made = source.make.remote(1)
    unread = source.make.remote(2)
    assert get(reader.check.remote(made, 1))
    ray.wait([unread], fetch_local=False)
    # Ray calls an actor dead while its process may still be serving reads.
    process = Path(f"/proc/{get(source.pid.remote())}")
    ray.kill(source)
    eventually(lambda: not process.exists())
    with pytest.raises(ray.exceptions.RayError) as failure:
        get(reader.check.remote(unread, 2))
    assert not isinstance(failure.value, ray.exceptions.GetTimeoutError)
    another = Actor.remote()
    assert get(reader.check.remote(another.make.remote(3), 3))
    assert len(get(reader.worlds.remote())) == 1
