"""generate shares its process with other threads, streams and graphs."""

import contextlib
import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from .helpers import assert_same_bits, captured
from .models import Recorder, prompts, small_qwen3
from .package import qk


class Job:
    """A sampled call whose rows end at different steps, and its result when it runs alone."""

    def __init__(self, model, length=9, steps=40):
        self.model = model
        self.options = {
            **prompts([length, 3, 5, 2], model.device),
            "max_new_tokens": steps,
            "do_sample": True,
            "eos_token_id": list(range(1, 20)),
        }
        self.expected = self.run(seeds=range(4))

    def run(self, **options):
        return qk.generate(self.model, **self.options, **options)

    def check(self, **options):
        assert_same_bits(self.run(seeds=range(4), **options), self.expected)


@pytest.fixture
def model(device):
    return small_qwen3(device, torch.bfloat16)


@pytest.fixture
def job(cuda):
    return Job(small_qwen3(cuda, torch.bfloat16))


@contextlib.contextmanager
def meanwhile(work):
    """Repeats `work` in another thread, and gives a list of what it has returned."""
    done, results = threading.Event(), []

    def repeat():
        while not done.wait(1e-4):
            results.append(work())

    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(repeat)
        try:
            yield results
        finally:
            done.set()
            thread.result()
    assert results


def test_two_threads_sample_while_a_third_draws_random_numbers(model):
    job = Job(model, steps=10)

    def work(_):
        job.check()
        return tuple(job.run().flatten().tolist())

    with meanwhile(lambda: torch.rand(9, device=model.device)), ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(work, range(8)))) == 8


def test_many_threads_each_on_its_own_stream(job):
    jobs = [Job(job.model, length) for length in range(10, 34)]
    torch.cuda.synchronize()

    def work(job):
        with torch.cuda.stream(torch.cuda.Stream()):
            job.check()
            job.check()

    with ThreadPoolExecutor(len(jobs)) as pool:
        assert len(list(pool.map(work, jobs))) == 24


def test_no_pooled_stream_has_its_work_taken(job):
    counts = torch.zeros(32, device="cuda").unbind()
    lanes = itertools.cycle([(torch.cuda.Stream(), count) for count in counts])
    torch.cuda.synchronize()

    def add():
        stream, count = next(lanes)
        with torch.cuda.stream(stream):
            count += 1

    with meanwhile(add) as additions:
        for _ in range(10):
            job.check()
    torch.cuda.synchronize()
    assert sum(counts) == len(additions)


def test_another_thread_synchronises_and_dead_graphs_are_collected(job):
    x = torch.zeros(9, device="cuda")
    graphs = [captured(lambda: x + 1) for _ in range(40)]

    def disturb():
        torch.cuda.synchronize()
        del graphs[-1:]

    with meanwhile(disturb):
        for _ in range(10):
            job.check()
    assert torch.rand(9, device="cuda").isfinite().all()


def test_an_interrupt_at_any_line(model):
    job = Job(model, steps=3)
    engine = qk._engine.__path__[0]

    def interrupted_at(place, lines):
        def trace(frame, event, arg):
            if not frame.f_code.co_filename.startswith(engine):
                return None
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            if lines[-1] == place:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            job.run(seeds=range(4))
        finally:
            sys.settrace(None)

    interrupted_at(None, lines := [])
    for place in sorted(set(lines)):
        if place[0].endswith(("recording.py", "loop.py")) or place[1] % 8 == 0:
            with pytest.raises(KeyboardInterrupt):
                interrupted_at(place, [])
            job.check()
    assert torch.is_grad_enabled() and (torch.rand(9, requires_grad=True) * 2).grad_fn
    assert torch.rand(9, device=model.device).isfinite().all()


def test_a_new_thread_for_each_call_leaves_no_memory(job):
    job, held = Job(job.model, steps=3), []
    for call in range(200):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(job.check).result()
        if call in (9, 199):
            gc.collect()
            held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[0] == held[1]


def test_called_from_a_streamer_on_a_side_stream(job):
    inner, streamer = Job(job.model, length=20, steps=5), Recorder()
    torch.cuda.synchronize()

    def put(tokens):
        with torch.cuda.stream(torch.cuda.Stream()):
            inner.check()

    streamer.put = put
    job.check(streamer=streamer)
    with torch.cuda.stream(torch.cuda.Stream()):
        job.check(streamer=streamer)
