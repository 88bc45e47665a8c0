"""`iostall plan` as its users meet it. The expected figures are worked out by hand."""

import json
from pathlib import Path

import numpy as np
import pytest

from iostall.recording.schema import Kind
from tests.support.planning import SMALL
from tests.support.running import ROOT
from tests.support.synthetic import FakePart, events

STORM = ROOT / "examples/storm/plan.toml"
FEW_FLAGS = "--nodes 64 --checkpoint-size 1.2TB --interval 15min --storage-bandwidth 20GB/s"
MORE_FLAGS = "--nics 2x100Gbit/s --uplinks 2x100Gbit/s --target 2min --observed-rate 6GB/s --observed-time 11min"


@pytest.fixture
def plan(run_plan):
    def plan(text, *arguments):
        Path("plan.toml").write_text(text)
        result = run_plan("plan.toml", "--json", *arguments)
        assert result.out, result.err
        return json.loads(result.out)

    return plan


def by_code(items):
    return {item["code"]: item for item in items}


@pytest.mark.parametrize("arguments", [[STORM], f"{FEW_FLAGS} {MORE_FLAGS}".split()])
def test_the_storm_is_the_path_and_not_capacity(run_plan, arguments):
    code, out, _ = run_plan(*arguments, "--json")
    plan = json.loads(out)
    assert (code, plan["schema"], plan["feasible"], plan["narrowest_link"]) == (0, 1, True, "storage")
    expected = {
        "mean_demand_bytes_per_second": 1.2e12 / 900,
        "drain_seconds": 60,
        "burst_demand_bytes_per_second": 1600e9,
        "oversubscription": 64,
        "target_bytes_per_second": 10e9,
        "lost_gpu_hours_per_day": 9011.2,
        "capacity_gpu_hours_per_day": 819.2,
        "congestion_gpu_hours_per_day": 8192,
    }
    assert {key: plan[key] for key in expected} == pytest.approx(expected)
    assert (plan["observed"]["one_pass_seconds"], plan["observed"]["passes"]) == pytest.approx((200, 3.3))
    assert list(by_code(plan["findings"])) == [
        "capacity.enough",
        "path.congested",
        "path.repeats",
        "storage.unmeasured",
    ]
    pauses = {option["code"]: option["pause_seconds"] for option in plan["options"] if option["code"] != "interval"}
    ranked = {"local_first": 9.375, "repair": 60, "stagger": 200, "rail": 200, "bandwidth": 630, "uplinks": 660}
    assert (list(pauses), pauses) == (list(ranked), pytest.approx(ranked))
    assert [turn["who"] for turn in plan["schedule"]["turns"]] == [f"{n}-{n + 7}" for n in range(0, 64, 8)]
    assert plan["failures"] == [{"lost": "uplink", "drain_seconds": 96, "feasible": True, "cut_off_nodes": 0}]
    two_flows = plan["hashing"][0]  # 60 s apart, and 96 s on one link
    assert (two_flows["all_on_one_probability"], two_flows["mean_drain_seconds"]) == pytest.approx((0.5, 78))

    shown = run_plan(*arguments).out
    for words in (
        "1.2 TB / 15 min = 1.33 GB/s for the whole cluster",
        "1.2 TB / 20 GB/s = 60 s",
        "1,600 GB/s, against 25 GB/s",
        "10 GB/s needed",
        "20 GB/s is unmeasured",
        "The path is the suspect",
        "one pass takes 200 s, so 11 min means about 3.3 passes, or other traffic",
    ):
        assert words in shown
    assert len(shown.splitlines()) < 50


@pytest.mark.parametrize(
    "arguments", [[STORM, "--checkpoint-size-per-node", "1.2TB"], FEW_FLAGS.replace("-size", "-size-per-node").split()]
)
def test_per_node_it_is_infeasible_and_staggering_is_not_advised(run_plan, arguments):
    code, out, err = run_plan(*arguments, "--json", "-o", "out")
    plan = json.loads(out)
    assert (code, plan["feasible"], plan["schedule"]) == (1, False, None)
    assert plan["mean_demand_bytes_per_second"] == pytest.approx(85.33e9, rel=1e-3)
    assert plan["drain_seconds"] == pytest.approx(64 * 60) == plan["shortest_interval_seconds"]
    options = by_code(plan["options"])
    assert "stagger" not in options
    assert plan["options"][0]["code"] == "bandwidth"
    assert (options["bandwidth"]["keeps_up"], options["local_first"]["keeps_up"]) == (True, False)
    assert "nothing was written" in err
    assert not Path("out").exists()
    shown = run_plan(*arguments).out
    assert shown.lower().count("stagger") == 1
    for words in ("No staggering can fix this", "needs 85.3 GB/s", "an interval of 64 min", "taken per node"):
        assert words in shown


def test_what_is_not_given_is_null_and_what_is_guessed_is_said(plan):
    result = plan(SMALL)
    unknown = ("burst_demand_bytes_per_second", "congestion_gpu_hours_per_day", "redone_gpu_hours_per_day", "observed")
    assert [result[key] for key in unknown] == [None] * 4
    assert "8 GPUs" in " ".join(result["assumptions"])
    options = by_code(result["options"])
    assert set(options) == {"local_first", "bandwidth", "stagger"}
    assert options["stagger"]["saved_gpu_hours_per_day"] < 0
    assert "a guess" in options["local_first"]["assumption"]


def test_what_is_said_to_be_needed_is_just_enough(plan):
    reading = SMALL + 'dataset.read_rate = "6GB/s"\n'
    short = plan(reading, "--interval", "200s")
    assert "needs 11 GB/s through the storage, or an interval of 250 s" in short["findings"][0]["remedy"]
    for bandwidth, interval, feasible in ((11, 200, True), (10.9, 200, False), (10, 250, True), (10, 249, False)):
        result = plan(reading, "--interval", f"{interval}s", "--storage-bandwidth", f"{bandwidth}GB/s")
        assert result["feasible"] == feasible


@pytest.mark.parametrize(
    ("flags", "codes"),
    [
        ("--interval 200s", ["capacity.tight"]),
        ("--target 99s", ["target.missed"]),
        ("--target 100s --observed-time 110s", []),
        ("--observed-time 50s", ["observed.too_fast"]),
        ("--observed-rate 5GB/s", ["path.congested"]),
        ("--nics 100Gbit/s", ["path.burst"]),
    ],
)
def test_findings_fire_only_on_their_evidence(plan, flags, codes):
    findings = plan(SMALL + "storage.measured = true", *flags.split())["findings"]
    assert list(by_code(findings)) == ["capacity.enough", *codes]


def test_options_override_what_a_job_sets_for_itself(plan):
    jobs = SMALL + '[[job]]\nnodes = 5\ncopies = 2\nparameters = "10B"\noptimizer = "none"\ninterval = "100s"'
    for flags, expected in (
        ("--interval 1h", (60e9, 3600)),
        ("--optimizer adam", (140e9, 100)),
        ("--checkpoint-size-per-node 1GB", (5e9, 100)),
    ):
        first = plan(jobs, *flags.split())["jobs"][0]
        assert (first["checkpoint_bytes"], first["interval_seconds"]) == expected


def test_a_slow_pass_gets_the_same_advice_whether_seen_as_a_rate_or_a_time(plan):
    assert plan(SMALL, "--observed-rate", "2GB/s")["options"] == plan(SMALL, "--observed-time", "500s")["options"]


def test_a_path_that_is_nearly_at_its_best_needs_no_repair(plan):
    assert "repair" not in by_code(plan(SMALL, "--observed-time", "107s")["options"])


def test_ethernet_speeds_are_bits(plan):
    assert plan(SMALL, "--nics", "2x100GbE")["burst_demand_bytes_per_second"] == 250e9


def test_the_offsets_of_a_few_jobs_are_all_shown(run_plan):
    Path("plan.toml").write_text(SMALL + '[[job]]\nnodes = 2\ncopies = 5\nname = "a"')
    assert "a-3 at 6.67 min" in " ".join(run_plan("plan.toml").out.split())


def test_a_small_job_overruns_beside_a_large_one(plan):
    jobs = '[[job]]\nnodes = 9\n[[job]]\nname = "small"\nnodes = 1\nsize = "50GB"\ninterval = "20s"'
    assert "small takes up to 50 s of its 20 s" in by_code(plan(SMALL + jobs)["findings"])["jobs.overrun"]["evidence"]


def test_local_first_needs_room_and_leaves_a_checkpoint_exposed(plan):
    option = by_code(plan(SMALL + 'local = {size = "300GB", write_rate = "5GB/s"}')["options"])["local_first"]
    assert option["figures"] == pytest.approx({"local_bytes_per_node": 300e9, "exposed_seconds": 100})
    assert (option["pause_seconds"], option["saved_gpu_hours_per_day"]) == pytest.approx((20, 0.08 * 80 * 24))
    assert option["keeps_up"]
    last = plan(SMALL + 'local.size = "299GB"')["options"][-1]
    assert (last["code"], last["keeps_up"]) == ("local_first", False)


def test_each_place_for_the_dataset_takes_what_it_can(plan):
    text = SMALL + 'dataset = {read_rate_per_gpu = "250MB/s", size = "40TB", volume_rate = "1.5GB/s"}\n'
    result = plan(text + 'local.size = "10TB"\nnetwork.nics = "100Gbit/s"')
    assert "reads alone are too much" in result["findings"][0]["remedy"]
    assert result["lost_gpu_hours_per_day"] == pytest.approx(1920 * (1 - 0.9 * 0.5))
    options = by_code(result["options"])
    for code, moved, speed, keeps_up in (
        ("local_nvme", 5e9, 10 / 15, False),
        ("cloud_volumes", 15e9, 1, True),
        ("shared_flash", 20e9, 1, True),
    ):
        assert options[code]["figures"]["moved_read_bytes_per_second"] == pytest.approx(moved)
        assert options[code]["lost_gpu_hours_per_day"] == pytest.approx(1920 * (1 - 0.9 * speed))
        assert options[code]["keeps_up"] == keeps_up
    behind_thin_uplinks = by_code(plan(text + 'storage.uplinks = "100Gbit/s"')["options"])["shared_flash"]
    assert not behind_thin_uplinks["keeps_up"]


def test_leaves_their_loss_and_a_separate_rail(plan):
    text = SMALL + '[network]\nnics = "2x100Gbit/s"\nleaves = 4\nleaf_uplinks = "2x1GB/s"\nother_traffic = "50%"\n'
    single = plan(text)  # the fullest leaf has three nodes
    assert (single["narrowest_link"], single["drain_seconds"]) == ("leaf_uplinks", pytest.approx(300))
    assert [(f["lost"], f["drain_seconds"], f["cut_off_nodes"]) for f in single["failures"]] == [
        ("leaf_uplink", pytest.approx(600), 0),
        ("leaf", None, 3),
    ]
    assert by_code(single["options"])["rail"]["pause_seconds"] == pytest.approx(150)
    dual = plan(text + "dual_homed = true", "--interval", "400s")  # five nodes on each pair
    assert dual["drain_seconds"] == pytest.approx(250)
    assert [(f["drain_seconds"], f["feasible"]) for f in dual["failures"]] == [
        (pytest.approx(1000 / 3), True),
        (pytest.approx(500), False),
    ]


def test_jobs_that_save_together_gain_by_taking_turns(plan, run_plan):
    result = plan(SMALL + '[[job]]\nname = "[red]\\u001b"\nnodes = 5\ncopies = 2\n')
    assert [job["mean_pause_seconds"] for job in result["jobs"]] == pytest.approx([200, 200])
    assert by_code(result["options"])["stagger"]["pause_seconds"] == pytest.approx(100)
    assert [turn["start_seconds"] for turn in result["schedule"]["turns"]] == [0, 500]
    shown = run_plan("plan.toml").out
    assert "[red]\\x1b-2" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("flags", "size"),
    [("--parameters 70B", 980e9), ("--parameters 7e9 --optimizer momentum", 70e9), ("--parameters 350m", 4.9e9)],
)
def test_the_size_follows_from_the_parameters(plan, flags, size):
    assert plan(SMALL, *flags.split())["checkpoint_bytes"] == pytest.approx(size)


@pytest.mark.parametrize("kind", [Kind.CHECKPOINT, Kind.FLUSH])
def test_the_size_and_the_interval_come_from_a_recording(plan, run_plan, kind):
    part = FakePart(Path("rec"))
    owner = part.rank(wait=np.zeros(40))
    part.finish()
    assert run_plan("--like", "rec")[::2] == (
        3,
        "iostall: error: --like: rec shows no checkpoint of known size; give --checkpoint-size\n",
    )
    saves = events(kind, part.step_end[[10, 20, 30]] - 0.05, 0.01, tid=1, bytes=1 << 30)
    part.writer.add_packed("events", saves.tobytes(), owner)
    part.finish()
    (job,) = plan(SMALL, "--like", "rec")["jobs"]
    assert (job["checkpoint_bytes"], job["interval_seconds"]) == (1 << 30, pytest.approx(1))
    assert job["nodes"] == 10
    assert json.loads(run_plan("--like", "rec", "--storage-bandwidth", "9GB/s", "--json").out)["jobs"][0]["nodes"] == 1


def test_a_policy_is_never_overwritten(run_plan):
    Path("policy.toml").write_text("measured")
    code, _, err = run_plan(STORM, "-o", ".")
    assert (code, Path("policy.toml").read_text(), Path("matrix.toml").exists()) == (2, "measured", False)
    assert "policy.toml exists" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nodes 0", "--nodes: cluster.nodes"),
        ("--nodes=-4", "--nodes: cluster.nodes"),
        ("--checkpoint-size 0TB", 'checkpoint.size: "0TB" must be more than zero'),
        ("--checkpoint-size=-1TB", "checkpoint.size: -1TB is negative"),
        ("--checkpoint-size 1.2T", "checkpoint.size: '1.2T' is ambiguous"),
        ("--checkpoint-size 1200", "checkpoint.size: 1200 has no unit"),
        ("--checkpoint-size-per-node 1TB", "--checkpoint-size and --checkpoint-size-per-node both"),
        ("--like rec", "--like and --checkpoint-size both"),
        ("--optimizer adam", "checkpoint.optimizer and precision go with parameters"),
        ("--interval 15", "--interval: checkpoint.interval: 15 has no unit"),
        ("--interval nan", "--interval: checkpoint.interval"),
        ("--interval 0.00001ms", "checkpoint.interval: 0.00001ms is too small"),
        ("--storage-bandwidth inf", "--storage-bandwidth: storage.bandwidth"),
        ("--storage-bandwidth 20GB", "storage.bandwidth: '20GB' is not a rate"),
        ("--storage-bandwidth 20gb/s", "20GB/s for bytes, or 20Gbit/s for bits"),
        ("--nics 2x100G", "network.nics: '100G' is ambiguous"),
        ("--nics 0x100Gbit/s", "network.nics: 0 is not a whole number"),
        ("--uplinks two", "storage.uplinks: 'two' is not a number of links"),
        ("--target 20min", "checkpoint.target, 20 min, is longer than checkpoint.interval"),
        ("--uplinks 100Gbit/s --observed-rate 13GB/s", "observed.write_rate is more than the 12.5 GB/s"),
    ],
)
def test_a_wrong_flag_is_named(run_plan, flags, message):
    code, out, err = run_plan(*FEW_FLAGS.split(), *flags.split())
    assert (code, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cluster.nodes = 10", "", "cluster.nodes is missing"),
        ('storage.bandwidth = "10GB/s"', "", "storage.bandwidth is missing"),
        ('checkpoint.size = "1TB"', "", "checkpoint.size is missing"),
        ('checkpoint.interval = "1000s"', "", "checkpoint.interval is missing"),
        ('size = "1TB"', "parameters = 70", "checkpoint.parameters: 70 is not a count of parameters"),
        ('"1TB"', "inf", "checkpoint.size"),
        ('"1000s"', "nan", "checkpoint.interval"),
        ("= 10", "= 2.5", "cluster.nodes"),
        ("bandwidth", "bandwith", "unknown key storage.bandwith; did you mean bandwidth?"),
        ("cluster.nodes", "nodes", "it belongs under [cluster]"),
        ("", 'checkpoint.size_per_node = "1TB"', "checkpoint.size and size_per_node are both set"),
        ("", "network.leaves = 2", "network.leaves and network.leaf_uplinks go together"),
        ("", 'network = {leaves = 11, leaf_uplinks = "1GB/s"}', "network.leaves is 11"),
        ("", "network.dual_homed = true", "network.dual_homed needs"),
        ("", 'network.other_traffic = "100%"', "network.other_traffic"),
        ("", 'network = {nics = "1GB/s", node_write_rate = "2GB/s"}', "network.node_write_rate is more"),
        ("", 'storage.uplinks = "1GB/s"\nstorage.measured = true', "storage.bandwidth is more than"),
        ("", 'dataset = {read_rate = "1GB/s", read_rate_per_gpu = "1GB/s"}', "dataset.read_rate and"),
        ("", "[job]\nnodes = 1", "[[job]]"),
        ("", "[[job]]\nnode = 1", "job: number 1: unknown key node"),
        ("", "[[job]]\nname = 'a'", "job number 1: nodes is missing"),
        ("", "[[job]]\nnodes = 6\ncopies = 2", "job.nodes add up to 12, and cluster.nodes is 10"),
        ("", "[[job]]\nnodes = 1\nstart = '1h'", "job number 1: start"),
        ("", "[[job]]\nnodes = 1\nname = 'a'\n" * 2, "job number 2: name 'a'"),
        ("", "observed.checkpoint_time = '1min'\n[[job]]\nnodes = 1\ncopies = 2", "observed describes"),
    ],
)
def test_a_wrong_key_is_named(run_plan, old, new, message):
    Path("plan.toml").write_text(SMALL.replace(old, new) if old else SMALL + new)
    code, out, err = run_plan("plan.toml")
    assert (code, out) == (2, "")
    assert message in err
