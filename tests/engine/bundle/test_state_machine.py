"""Random commands, some concurrent and some killed, checked against a reference model of the bundle."""

import copy
import itertools
import multiprocessing
import os
import random
import signal
from dataclasses import dataclass, field

import pandas as pd
import pytest

import engine
from engine.bundle.storage import BundleStorage, S3Storage
from engine.bundle.store import BundleStore
from tests.engine.bundle.stored_files import find_files_with_ids

USERS, ITEMS = [f"person{n:02}" for n in range(40)], [f"i{n}" for n in range(6)]
REFUSED, KILLED = 2, -signal.SIGKILL  # exit codes
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    [engine.train.__module__, engine.update.__module__, engine.prune.__module__, "pandas", "pytest", "s3fs"]
)


@dataclass
class ReferenceVersion:
    trained_ratings: dict  # the overall rating, by user and item
    updates: list  # the step at which each was made, and its ratings
    start_step: int
    is_held: bool


@dataclass
class ReferenceBundle:
    """Versions are numbered in order of creation. Each command's method returns whether it is refused."""

    versions: dict = field(default_factory=dict)
    live_stack: list = field(default_factory=list)
    forgotten: set = field(default_factory=set)
    dropped: set = field(default_factory=set)
    next_number: int = 0
    step: int = 0

    @property
    def live(self):
        return self.versions[self.live_stack[-1]]

    def add_version(self, version):
        self.versions[self.next_number] = version
        self.live_stack += [] if version.is_held else [self.next_number]
        self.next_number += 1

    def find_missed_updates(self, version):
        updates = self.live.updates if self.live_stack else []
        return [
            update for update in updates if update[0] > version.start_step and update not in version.updates
        ]

    def apply_command(self, command, start_step):
        """Return the state after `command`, which started at `start_step`, and whether it is refused."""
        state, (verb, argument) = copy.deepcopy(self), command
        state.step += 1
        return (self, True) if getattr(state, verb)(argument, start_step) else (state, False)

    def train(self, options, start_step):
        version = ReferenceVersion(
            options["ratings"], [], start_step, options["hold"] or options["is_broken"]
        )
        version.updates = self.find_missed_updates(version)
        self.add_version(version)

    def update(self, options, start_step):
        self.forgotten |= set(options["forget_users"])
        self.dropped = (self.dropped | set(options["drop_items"])) - set(options["restore_items"])
        updates = self.live.updates + [(self.step, options["ratings"])] * bool(options["ratings"])
        self.add_version(ReferenceVersion(self.live.trained_ratings, updates, self.step - 1, options["hold"]))

    def promote(self, number, start_step):
        if number not in self.versions:
            return True
        version = self.versions[number]
        missed_updates = self.find_missed_updates(version) if version.is_held else []
        version.is_held = False
        if missed_updates:
            updates = version.updates + missed_updates
            self.add_version(ReferenceVersion(version.trained_ratings, updates, version.start_step, False))
        elif number != self.live_stack[-1]:
            self.live_stack.append(number)
        return False

    def rollback(self, _, start_step):
        self.live_stack.pop()
        return not self.live_stack

    def prune(self, keep, start_step):
        others = [number for number in self.versions if number != self.live_stack[-1]]
        for number in others[: max(0, len(others) + 1 - keep)]:
            del self.versions[number]
        self.live_stack = [n for n, _ in itertools.groupby(n for n in self.live_stack if n in self.versions)]

    def summarise(self):
        """Return each version's ratings and held flag, the live stack as indices, and the dropped items."""
        numbers, summaries = list(self.versions), []
        for version in self.versions.values():
            ratings = dict(version.trained_ratings)
            for _, new_ratings in version.updates:
                ratings |= new_ratings
            ratings = {pair: rating for pair, rating in ratings.items() if pair[0] not in self.forgotten}
            summaries.append((ratings, version.is_held))
        return summaries, [numbers.index(number) for number in self.live_stack], self.dropped


def summarise_bundle(location):
    """Return the equivalent of `ReferenceBundle.summarise` for `location`, and its versions' names."""
    versions, summaries = engine.versions(location), []
    for version in versions:
        bundle = engine.Recommender.load(location, version.name).bundle
        pairs = zip(
            bundle.users.names[bundle.history.user_index],
            bundle.items.names[bundle.history.item],
            strict=True,
        )
        ratings = dict(zip(pairs, bundle.history.values[:, 0].tolist(), strict=True))
        assert set(bundle.users.names) == {user for user, _ in ratings}
        summaries.append((ratings, version.status == "held"))
    names, dropped = [version.name for version in versions], set(bundle.items.names[bundle.dropped])
    return (
        summaries,
        [names.index(release.version) for release in BundleStore(location).list_releases()],
        dropped,
    ), names


def sample_command(rng, reference):
    def sample_ratings(density):
        return {(user, item): rng.randint(1, 5) for user in USERS for item in ITEMS if rng.random() < density}

    def sample_ids(ids, probability):
        return rng.sample(ids, 1) if rng.random() < probability else []

    has_versions = bool(reference.versions)
    verbs = ["train"] * 3 + ["update"] * 6 + ["promote"] * 3 + ["rollback", "prune"]
    verb = rng.choice(verbs) if has_versions else "train"
    if verb == "train":
        is_broken = has_versions and rng.random() < 0.2
        ratings = {(f"keeper{n}", item): 1 + 4 * (n % 2) for n, item in enumerate(ITEMS)}
        ratings |= {} if is_broken else sample_ratings(0.7)
        return verb, {"ratings": ratings, "is_broken": is_broken, "hold": has_versions and rng.random() < 0.3}
    if verb == "update":
        options = {
            "ratings": sample_ratings(0.03 * rng.randint(0, 1)),
            "forget_users": sample_ids(USERS, 0.4),
            "hold": rng.random() < 0.15,
        }
        if rng.random() < 0.7:
            return verb, options | {"drop_items": sample_ids(ITEMS[:3], 0.3), "restore_items": []}
        return verb, options | {"drop_items": [], "restore_items": sample_ids(ITEMS[:3], 1)}
    return verb, rng.choice(list(reference.versions)) if verb == "promote" else rng.randint(2, 3)


def to_reviews(ratings):
    rows = [(*pair, rating) for pair, rating in ratings.items()]
    return pd.DataFrame(rows, columns=["user", "item", "overall"]) if rows else None


def run_command(location, command, version_names):
    """Return the exit code of `command` on the bundle at `location`. `version_names` are by number."""
    verb, argument = command
    try:
        if verb == "train":
            options = {"hold": argument["hold"], "force": not argument["is_broken"], "retriever": "popular"}
            engine.train(to_reviews(argument["ratings"]), "bias", out=location, progress=False, **options)
        elif verb == "update":
            options = dict(argument)
            engine.update(location, reviews=to_reviews(options.pop("ratings")), **options)
        else:
            arguments = {"promote": [version_names.get(argument)], "prune": [argument], "rollback": []}[verb]
            getattr(engine, verb)(location, *arguments)
    except engine.HeldBackError:
        assert argument["is_broken"]
    except engine.InputError as error:
        assert "has no" in str(error), error
        return REFUSED
    return 0


def run_until_killed(location, command, version_names, environment, barrier, max_writes):
    """The target of a child process, which kills itself when it attempts more than `max_writes` writes."""
    os.environ.update(environment)
    write_indices = itertools.count()

    def inject_kill(method):
        def kill_or_call(*arguments):
            if next(write_indices) == max_writes:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*arguments)

        return kill_or_call

    BundleStorage.write_file = inject_kill(BundleStorage.write_file)
    BundleStorage.delete_file = inject_kill(BundleStorage.delete_file)
    S3Storage.swap_pointer = inject_kill(S3Storage.swap_pointer)
    BundleStore(location).read_state()
    barrier.wait(120)
    os._exit(run_command(location, command, version_names))


def run_concurrently(rng, location, commands, version_names, environment):
    """Return the exit codes of `commands`, each of which runs in a process that may be killed."""
    barrier, processes = PROCESS_CONTEXT.Barrier(len(commands)), []
    for command in commands:
        max_writes = rng.choice([None, None, 0, rng.randint(1, 4), rng.randint(5, 20)])
        arguments = location, command, version_names, environment, barrier, max_writes
        processes.append(PROCESS_CONTEXT.Process(target=run_until_killed, args=arguments))
        processes[-1].start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def enumerate_outcomes(states, commands, exit_codes):
    """Yield the result of each order of `commands` after `states`. A killed one may have had no effect."""
    if not commands:
        yield states[-1]
    for index, (command, exit_code) in enumerate(zip(commands, exit_codes, strict=True)):
        remaining = commands[:index] + commands[index + 1 :], exit_codes[:index] + exit_codes[index + 1 :]
        if exit_code == KILLED:
            yield from enumerate_outcomes(states, *remaining)
        for start_state in states if command[0] == "train" else states[-1:]:
            state, is_refused = states[-1].apply_command(command, start_state.step)
            if exit_code in (REFUSED if is_refused else 0, KILLED):
                yield from enumerate_outcomes([*states, state], *remaining)


def check_random_commands(location, seed, step_count, environment):
    rng, reference, version_names = random.Random(seed), ReferenceBundle(), {}
    has_raced = has_killed = False
    for step in range(step_count):
        is_concurrent = step % 2 == 1
        commands = [sample_command(rng, reference) for _ in range(rng.randint(1, 3) if is_concurrent else 1)]
        if is_concurrent:
            exit_codes = run_concurrently(rng, location, commands, version_names, environment)
        else:
            commands = [("prune", 3)] if len(reference.versions) > 4 else commands
            exit_codes = [run_command(location, commands[0], version_names)]
        has_raced |= len(commands) > 1
        has_killed |= KILLED in exit_codes
        actual, names = summarise_bundle(location)
        outcomes = enumerate_outcomes([reference], commands, exit_codes)
        matches = [state for state in outcomes if state.summarise() == actual]
        assert matches, f"step {step}: {[verb for verb, _ in commands]} ended with {exit_codes}"
        reference = max(matches, key=lambda state: len(state.forgotten))
        for number, name in zip(reference.versions, names, strict=True):
            assert version_names.setdefault(number, name) == name
        if not is_concurrent and commands[0][0] == "update" and commands[0][1]["forget_users"]:
            assert find_files_with_ids(location, *reference.forgotten) == []
    assert has_raced and has_killed


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))])
def test_random_commands_on_disk(tmp_path, seed):
    check_random_commands(str(tmp_path), seed, 60, {})


@pytest.mark.parametrize(
    ("seed", "step_count"), [(7, 14), *(pytest.param(n, 50, marks=pytest.mark.slow) for n in (8, 9))]
)
def test_random_commands_on_s3(bucket, seed, step_count):
    check_random_commands("s3://bucket/bundle", seed, step_count, bucket.environment)
