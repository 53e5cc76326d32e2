from healthguard.model.report import Event, Gpu
from tests.rules.rig import Rig, gpu, pci, policy, xid


def test_an_event_before_any_telemetry_takes_the_uuid_once_it_is_known():
    rig = Rig()
    rig.log(Event("xid", code=79, pci="00000000:10:00.0"))
    assert rig.finding.subject == pci(0)
    rig.send(gpu(0), gpu(1))
    assert (rig.finding.subject, len(rig.node.gpus)) == ("GPU-0", 2)


def test_when_indexes_shift_history_follows_the_uuid_and_an_index_means_its_new_holder():
    rig = Rig()
    rig.send(gpu(0, ecc_correctable=0), gpu(1, ecc_correctable=50_000))
    rig.run(20, Gpu("GPU-1", 0, pci(1), signals={"ecc_correctable": 50_000}))
    assert not rig.findings
    rig.log(Event("xid", code=79, index=0))
    assert rig.finding.subject == "GPU-1"


def test_a_replacement_is_a_repair_and_takes_no_blame():
    rig = Rig()
    rig.send(gpu(remap_failed=1, remap_pending=1, ecc_correctable=0))
    finding = next(finding for finding in rig.findings if finding.rule == "remap-failed")
    new = Gpu("GPU-new", 0, pci(0), signals={"remap_failed": 0, "ecc_correctable": 5000})
    rig.run(300)
    rig.run(100, new)
    assert (rig.finding, finding.subject, finding.evidence.gpu.uuid) == (finding, "GPU-0", "GPU-0")
    rig.restart()
    rig.run(620, new)
    assert (rig.findings, len(rig.node.gpus)) == ([], 1)


def test_a_replacement_does_not_inherit_counted_events():
    rig = Rig(policy("xid: 109, count: 2, within: 1h"))
    rig.send(gpu(), events=[xid(109)])
    rig.run(300)
    rig.run(70, Gpu("GPU-new", 0, pci(0)))
    rig.log(xid(109))
    assert not rig.findings


def test_sources_with_different_identifiers_feed_one_gpu():
    rig = Rig(policy("when: util > 0.5 and temperature > 80 and power > 100"))
    rig.send(gpu(util=1), source="agent")
    rig.send(Gpu(index=0, signals={"temperature": 85}), source="one")
    rig.send(Gpu(uuid="gpu-0", signals={"power": 300}), source="other")
    assert rig.finding.subject == "GPU-0"


def test_slots_that_turn_out_to_be_one_gpu_merge_and_repeat_nothing():
    rig = Rig()
    rig.send(Gpu(uuid="GPU-0"), source="agent")
    rig.send(Gpu(index=0, last_xid=79), source="exporter")
    rig.send(gpu(), source="agent")
    rig.send(Gpu(index=0, last_xid=79), source="exporter")
    assert (len(rig.node.gpus), rig.finding.subject, rig.finding.count) == (1, "GPU-0", 1)


def test_two_sources_of_one_counter_make_no_growth_and_the_second_takes_over():
    rig = Rig()
    for _ in range(5):
        rig.run(10, gpu(ecc_correctable=100), source="agent")
        rig.run(10, gpu(ecc_correctable=90_000), source="exporter")
    rig.run(400, gpu(ecc_correctable=90_000), source="exporter")
    assert not rig.findings
    rig.run(10, gpu(ecc_correctable=92_000), source="exporter")
    assert rig.rules == ["correctable-ecc-rate"]


def test_node_names_match_across_case_and_domain_but_not_across_domains():
    rig = Rig()
    for name in ("N1.a.example", "n1", "n1.b.example"):
        rig.log(xid(79), node=name)
    assert [finding.count for finding in rig.findings] == [2, 1]
