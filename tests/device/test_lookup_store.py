"""The store of earlier replies, without an engine."""

import random

import pytest

from tests.device.test_lookup_kernels import Rig, where  # noqa: F401

K, OURS, THEIRS = 3, b"ours", b"theirs"
PROMPT, REPLY = list(range(100, 110)), list(range(1, 81))


@pytest.fixture
def rig(where):  # noqa: F811
    from vllm_accel.drafters.lookup.store import ReplyStore

    rig = Rig(where, 2, 128, K, vocab_size=500)
    rig.lookup.store = ReplyStore(rig.history, capacity=256)
    return rig


def finish(rig, salt, reply):
    rig.lookup.store.add_request(0, salt)
    rig.write(0, PROMPT + reply)
    rig.upload()
    rig.lookup.store.keep_reply(0, len(PROMPT))


def begin(rig, salt, text):
    rig.lookup.add_request(1)
    rig.lookup.store.add_request(1, salt)
    rig.write(1, text)


def drafts(rig, salt, text):
    begin(rig, salt, text)
    return rig.draft([(-1, 0, 0, [0] * K), (1, 1, 0, [0] * K)], K)[1]


def test_a_reply_is_copied_up_to_its_end_and_a_prompt_never(rig):
    finish(rig, OURS, REPLY)
    assert drafts(rig, OURS, [300, 1, 2]) == [3, 4, 5]
    assert drafts(rig, OURS, REPLY[55:66]) == [67, 68, 69]
    assert drafts(rig, OURS, REPLY[70:78]) == [79, 80, 0]
    assert drafts(rig, OURS, PROMPT[:6]) == [PROMPT[5]] * K  # no match repeats the last token


def test_only_the_same_salt_shares(rig):
    finish(rig, OURS, REPLY[:20])
    finish(rig, None, REPLY[20:40])
    assert drafts(rig, OURS, REPLY[:9]) == [10, 11, 12]
    assert drafts(rig, THEIRS, REPLY[:9]) == drafts(rig, None, REPLY[:9]) == [9] * K
    assert drafts(rig, None, REPLY[20:29]) == drafts(rig, OURS, REPLY[20:29]) == [29] * K


def test_an_index_that_points_at_anothers_reply_gives_nothing(rig):
    finish(rig, THEIRS, REPLY[:20])
    rig.lookup.store._index.fill_(9)
    assert drafts(rig, THEIRS, REPLY[:9]) == [10, 11, 12]
    assert drafts(rig, OURS, REPLY[:9]) == [9] * K


def test_the_longer_match_wins(rig):
    finish(rig, OURS, [1, 2, 3, 4, 50, 51, 52, 9, 9, 3, 4, 60, 61, 62])
    assert drafts(rig, OURS, [1, 2, 3, 4]) == [50, 51, 52]
    assert drafts(rig, OURS, [7, 3, 4]) == [60, 61, 62]
    assert drafts(rig, OURS, [7, 3, 4, 70, 71, 72, 7, 3, 4]) == [70, 71, 72]


def test_the_oldest_replies_make_room(rig):
    replies = [random.Random(seed).sample(range(200, 500), 70) for seed in range(4)]
    for reply in replies:
        finish(rig, OURS, reply)
    assert drafts(rig, OURS, replies[0][:9]) != replies[0][9:12]
    # The last one runs over the ring's end, which lies after its 43rd token.
    for reply in replies[1:]:
        assert drafts(rig, OURS, reply[33:42]) == reply[42:45]


def test_a_drafter_is_overruled_only_by_a_long_match(rig):
    finish(rig, OURS, REPLY)
    for text, expected in (([300, 8, 9], [400] * K), (REPLY[:9], [10, 11, 400])):
        begin(rig, OURS, text)
        assert rig.revise([(1, 1, 0, [400] * K)], 2) == [expected]
    assert rig.lookup._chooser.copied[0, :2].tolist() == [1, 1]
    assert rig.lookup.num_from_drafter()[1].item() == 0
