"""Tests that every engine gets. A module's test class inherits the set that fits its engine."""

from dataclasses import replace
from functools import partial
from os.path import commonprefix
from unittest.mock import patch

import pytest

from tests.device.kit import checks, conditions
from tests.device.kit.checks import EAGER_DRAFTER, MANAGERS, ROUND
from tests.device.kit.records import Ask, prompt
from tests.device.kit.sampled_drafts import check_sampled_drafts

ENDLESS = 200  # tokens, for a request that is ended by its client
MAX_EAGER_LAUNCHES = 8
SETTINGS = (
    {"temperature": 0.6},
    {"temperature": 1.2, "top_k": 4},
    {"temperature": 1.0, "top_p": 0.6},
    {"temperature": 0.9, "top_k": 12, "top_p": 0.8},
)

both_paths = pytest.mark.parametrize(
    ("path", "steady"),
    [((), [ROUND]), ((conditions.managers_only,), [MANAGERS])],
    ids=["round", "managers"],
)
# For a slow test, where others in `make test` take the same engine off the fast path.
both_paths_if_extended = pytest.mark.parametrize(
    ("path", "steady"),
    [
        ((), [ROUND]),
        pytest.param((conditions.managers_only,), [MANAGERS], marks=pytest.mark.extended),
    ],
    ids=["round", "managers"],
)


def drain_and_refill(requests):
    """A full batch loses a request every other step until one is left, and then fills again."""
    refill = 2 * requests + 1
    return [
        Ask(prompt(3), ENDLESS, abort=refill + 4),
        *(Ask(prompt(2 + i, 1), ENDLESS, abort=1 + 2 * i) for i in range(1, requests)),
        *(Ask(prompt(1 + i, 2), 5 + i, start=refill) for i in range(1, requests)),
    ]


def one_and_four(block_size, visitors=3, **sampling):
    """One request crosses a block's edge, while others join it and leave, twice."""
    lengths = (block_size - 9, *[2, 5, 7][:visitors], *[6, 3, 4][:visitors])
    times = ((0, 16), *[(3, 7)] * visitors, *[(10, 14)] * visitors)
    return [
        Ask(prompt(length), ENDLESS, start, abort, sampling and sampling | {"seed": length})
        for length, (start, abort) in zip(lengths, times, strict=True)
    ]


def check_guarded(engine, asks, *path, steady=None):
    run = engine.check(asks, conditions.guarded_cache, *path, steady=steady)
    assert not run.notes["stray_writes"], "stray writes: " + "\n".join(run.notes["stray_writes"])


def check_sampling(engine, settings, *run_conditions, steady=None):
    """Sampled tokens follow the target's distribution, for a full batch of mixed `settings`."""
    # The simulator gets about 100 draws for each setting, and a real device about 800.
    waves, tokens = (1, 32) if engine.device.simulated else (4, 64)
    asks = [
        Ask(prompt(4, i), tokens, sampling=settings[i % len(settings)] | {"seed": i})
        for i in range(waves * engine.max_num_seqs)
    ]
    run = engine.check(asks, *run_conditions, steady=steady)
    checks.check_distribution(engine.models, run.replies)
    if engine.models.samples_drafts:
        scale = engine.setup.speculation.get("draft_temperature_scale", 1.0)
        print(check_sampled_drafts(engine.models, run.replies, scale))


def is_seeded_tie(engine, reply, index, rival):
    """Whether rounding could make a seeded request draw `rival` as its token `index`.

    A draw's noise depends on the seed and the position alone. So the engine draws there again,
    with no drafts, and with the rival's logit and the edge of the nucleus moved by a margin.
    """
    known, sampling = len(reply.ask.prompt) + index, reply.ask.sampling
    spread = engine.models.forward(reply)[0][known - 1].std().item()
    nudged = sampling | {"logit_bias": {rival: checks.TIE_MARGIN * spread}}
    edges = [{"top_p": sampling["top_p"] + by} for by in (-0.02, 0.02) if "top_p" in sampling]
    asks = [Ask(reply.sequence[:known], 4, sampling=nudged | edge) for edge in [{}, *edges]]
    run = engine.check(asks, partial(conditions.scripted_depths, [0]))
    return rival in [again.tokens[0] for again in run.replies]


class Decoding:
    def test_batch_drains_and_refills(self, engine):
        run = engine.check(drain_and_refill(engine.max_num_seqs))
        loads = {step.requests for step in run.steps if step.steady}
        assert loads == set(range(1, engine.max_num_seqs + 1))

    def test_decodes_up_to_max_model_len_beside_a_short_request(self, engine):
        longest = Ask(prompt(engine.max_model_len - 14), 14)
        engine.check([Ask(prompt(5), 16), longest])

    def test_settings_change_between_rounds(self, engine):
        """Each newcomer takes over a slot, and changes which sampler the batch needs."""
        visitors = [
            Ask(prompt(3 + i), ENDLESS, 2 + 3 * i, 5 + 3 * i, settings | {"seed": i})
            for i, settings in enumerate([SETTINGS[0], SETTINGS[1], {}, SETTINGS[2]])
        ]
        stayer = [Ask(prompt(6), ENDLESS, abort=15)] if engine.max_num_seqs > 1 else []
        engine.check(stayer + visitors)

    def test_another_graph_keeps_no_more_tensors_alive(self, engine):
        """A workspace for each graph would show at every one of them."""
        if "FULL" not in engine.graphs["target"]["mode"]:
            pytest.skip("no full graphs")
        kept = engine.facts["kept_bytes"]
        limit = 3 << 10 if engine.device.simulated else 32 << 10  # under any workspace there
        for role in kept.keys() & {"draft_prefill"} | {"target"}:
            assert min(kept[role]) < limit, kept


class RoundCounts:
    @pytest.mark.only_on("simulator")
    def test_what_a_steady_round_costs_the_host(self, engine, record_property):
        run = engine.check([Ask(prompt(4), ENDLESS, abort=8)], conditions.counted_steps)
        k, config = engine.setup.k, engine.models.target.config
        recurrent = getattr(config, "layer_types", []).count("linear_attention")
        layers = config.num_hidden_layers - recurrent
        # The first steady step also loads the batch.
        for step, counts in list(zip(run.steps, run.notes["counts"], strict=True))[2:]:
            assert step.paths == ROUND
            assert counts.replays == 2 + bool(k) + bool(recurrent), counts
            assert counts.updates == layers + k, counts  # one for each attention site
            assert counts.host_waits <= (1 if k else 0), counts
            assert counts.idle_host_waits == 0, counts
            assert counts.eager_launches <= MAX_EAGER_LAUNCHES, counts
        record_property("steady round", str(counts))
        print(f"A steady round at {k=}: {counts}")


class Speculation(Decoding):
    def test_the_drafter_only_writes_keys_and_values_for_prompt_tokens(self, engine):
        """Prompts of one chunk and of two join a decoding request."""
        asks = [Ask(prompt(4), 14), Ask(prompt(9), 6, start=2), Ask(prompt(40), 6, start=3)]
        during = (conditions.two_pass_prompts, partial(conditions.chunks_of, 32))
        two_passes = engine.setup.mixed | {"draft_prefill": "eager"}
        with patch.object(engine, "setup", replace(engine.setup, mixed=two_passes)):
            run = engine.check(asks, *during)
        assert sum(step.paths.get("draft_prefill") == "eager" for step in run.steps) >= 3

    def test_graphs_draft_and_accept_as_the_eager_drafter_does(self, engine):
        asks = [
            Ask(prompt(3), 12),
            Ask(prompt(8), 12),
            Ask(prompt(5), 8, sampling={"temperature": 0.5, "seed": 1}),
        ]
        eager = engine.check(asks, conditions.eager_drafter, steady=[EAGER_DRAFTER])
        checks.check_same_rounds(eager, engine.check(asks))
        managers = engine.check(asks, conditions.managers_only, steady=[MANAGERS])
        checks.check_same_rounds(eager, managers)


class OtherHeadCounts:
    def test_every_role_has_full_graphs_in_the_profiling_pass_and_the_real_one(self, engine):
        for graphs in (engine.facts["profiled_graphs"], engine.graphs):
            covered = {graphs[role]["max_requests"] for role in MANAGERS}
            assert covered == {engine.max_num_seqs}, graphs


class AutoDepth:
    """For `method: auto` with a ceiling of 3."""

    @both_paths
    def test_the_depth_changes_within_requests(self, engine, path, steady):
        """A row with no drafts resumes from its last accepted token, and the drafter after it."""
        script = [depth for depth in (3, 0, 2, 0, 1, 3, 1) for _ in range(3)]
        asks = [
            Ask(prompt(engine.block_size - 12), ENDLESS, abort=len(script)),
            Ask(prompt(3), ENDLESS, abort=len(script), sampling=SETTINGS[1] | {"seed": 0}),
            Ask(prompt(4), 8, start=6),
        ]
        depths = partial(conditions.scripted_depths, script)
        run = engine.check(asks, depths, *path, steady=steady)
        assert {step.depth for step in run.steps if step.steady} == {0, 1, 2, 3}

    def test_the_depth_changes_at_every_step(self, engine):
        depths = partial(conditions.scripted_depths, [3, 3, 0, 1, 0, 3, 2, 0, 0])
        run = engine.check([Ask(prompt(4), 20), Ask(prompt(9), 16, start=2)], depths)
        assert set(run.fallbacks) == {"prefill"}, run.fallbacks

    @pytest.mark.only_on("simulator")
    def test_at_depth_0_the_drafter_stops_before_its_attention(self, engine):
        sites = {}
        for depth in (0, 1):
            depths = partial(conditions.scripted_depths, [depth])
            run = engine.check([Ask(prompt(4), ENDLESS, abort=4)], depths, conditions.counted_steps)
            sites[depth] = run.notes["counts"][2].updates
        assert sites[0] == sites[1] - 1

    def test_a_seed_gives_the_reply_that_it_gives_with_no_drafts(self, engine):
        asks = [Ask(prompt(4, i), 14, sampling=SETTINGS[i] | {"seed": i}) for i in range(3)]
        plain = engine.check(asks, partial(conditions.scripted_depths, [0]))
        depths = partial(conditions.scripted_depths, [3, 3, 3, 1, 1, 1, 2])
        for path, steady in (((), [ROUND]), ((conditions.managers_only,), [MANAGERS])):
            drafted = engine.check(asks, depths, *path, steady=steady)
            assert drafted.acceptance > 0
            for first, second in zip(plain.replies, drafted.replies, strict=True):
                # Rounding differs with the width of a step, and may tip a near tie.
                if (shared := len(commonprefix([first.tokens, second.tokens]))) < 14:
                    assert is_seeded_tie(engine, first, shared, second.tokens[shared]), (
                        f"{first} parts at token {shared}: {first.tokens} and {second.tokens}"
                    )

    def test_whatever_the_policy_chooses_is_replayed(self, engine):
        engine.check([Ask(prompt(4), 24), Ask(prompt(6), 12)], conditions.depth_policy)


class Hybrid:
    """For a Gated DeltaNet target. A missed write of its state spoils all later tokens."""

    def test_prompts_and_last_chunks_shaped_like_decode_steps(self, engine):
        k = engine.setup.k
        for length in (*range(1, k + 3), *range(33, 35 + k)):
            engine.check([Ask(prompt(length), 10)], partial(conditions.chunks_of, 32))

    def test_prompts_join_decoding_requests_in_reused_slots(self, engine):
        lengths = (*range(1, engine.setup.k + 3), *range(28, 38))
        asks = [Ask(prompt(length), 6 + i % 7, start=i) for i, length in enumerate(lengths)]
        engine.check([Ask(prompt(7), 60), *asks], partial(conditions.chunks_of, 32))

    def test_the_state_moves_on_at_a_block_edge(self, engine):
        """With prefix caching, decoding copies the state into the next block."""
        size = engine.block_size
        engine.check([Ask(prompt(size - gap), 24) for gap in (1, 3, 6, 11)])
        engine.check([Ask(prompt(2 * size - 9), 24)], conditions.lagging_device)

    def test_a_prefix_hit_restores_the_state(self, engine):
        size = engine.block_size
        shared = prompt(3 * size + 1)
        prompts = (shared, shared, shared[:-2], shared[: 2 * size] + prompt(5))
        run = engine.check([Ask(tokens, 10, start=25 * i) for i, tokens in enumerate(prompts)])
        assert run.replies[1].cached_tokens >= size
