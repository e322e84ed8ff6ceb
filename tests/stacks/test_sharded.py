"""hwoptim on several ranks. The checks are in `two_ranks.py` and `shard_ranks.py`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import environment, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def passed_on_each(ranks, module, *arguments):
    env = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

    def run(rank):
        return python("-m", f"tests.stacks.{module}", rank, *arguments, env=env)

    with ThreadPoolExecutor(ranks) as pool:
        every = list(pool.map(run, range(ranks)))
    assert not any(each.returncode for each in every), "\n".join(each.stderr for each in every)
    return [each.stdout.split() for each in every]


def check_shards(ranks, folder, *checks):
    assert passed_on_each(ranks, "shard_ranks", ranks, folder, *checks) == [list(checks)] * ranks


@pytest.mark.slow
def test_on_two_gloo_ranks(tmp_path):
    assert list(map(len, passed_on_each(2, "two_ranks", tmp_path))) == [5, 5]


def test_shards_get_the_fused_kernels(tmp_path):
    check_shards(
        2,
        tmp_path,
        "fused_kernels_give_the_unsharded_bits",
        "state_is_coded_by_the_size_of_the_whole",
        "clipping_is_by_the_global_norm",
        "replicas_of_hybrid_sharding_count_once",
        "any_placements_share_a_group",
        "shards_round_differently_and_replicas_alike",
        "nothing_is_held_or_assumed_between_steps",
        "a_settled_step_reads_the_shards_directly_and_notices_every_change",
        "a_settled_step_notices_other_placements",
        "release_works_under_fsdp2_and_is_refused_under_ddp",
        "unsharded_8_bit_state_moves_onto_shards_and_off_them",
        "ranks_that_hold_different_parts_are_not_clipped_alone",
        "a_sharded_table_is_rounded_as_a_whole_one_is",
    )


def test_a_checkpoint_of_two_ranks_resumes_on_two_and_on_three(tmp_path):
    check_shards(2, tmp_path, "a_checkpoint_resumes_bit_for_bit")
    check_shards(3, tmp_path, "that_checkpoint_resumes_on_other_ranks")
