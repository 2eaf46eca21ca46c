//! Which barriers and fences order two accesses to shared memory, and which only seem to.

use ferrogemm_sim::FaultKind::Race;

use crate::harness::{Case, ptx, wait};

const NO_PROXY_FENCE: &str = "with no fence.proxy.async between";
const UNORDERED: &str = "with no release and acquire between";
const UNORDERED_IN_CLUSTER: &str = "with no release and acquire of cluster scope";

const FENCE: &str = "fence.proxy.async.shared::cta;";
const READ: &str = "ld.shared.b32 r0, [sm];";
const BULK_LOAD: &str = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes";

/// Warp 1 runs `earlier` and arrives. Warp 0 waits for that, and runs `later`.
fn two_warps(earlier: &str, later: &str) -> Case {
    let body = format!(
        "@first mbarrier.init.shared.b64 [bar], 32; @first mbarrier.init.shared.b64 [bar+8], 1; bar.sync 0;
         setp.lt.u32 p0, tid, 32; @p0 bra LATER;
         {earlier}
         mbarrier.arrive.shared.b64 _, [bar]; /* arrived */ ret;
         LATER: /* waiting */ {} @!first ret;
         {later}",
        wait("bar", 0)
    );
    ptx(&body).threads(64).data(10..14)
}

/// Overwrites the first chunk by TMA, and copies its second word to the buffer's first.
fn refill() -> String {
    format!(
        "mbarrier.arrive.expect_tx.shared.b64 _, [bar+8], 16; {BULK_LOAD} [sm], [data], 16, [bar+8];
         {} ld.shared.b32 r0, [sm+4]; st.global.b32 [data], r0;",
        wait("bar+8", 0)
    )
}

#[test]
fn tma_needs_a_proxy_fence_to_overwrite_what_threads_have_used() {
    let uses = [
        (READ, "read"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r0}, [sm];", "read"),
        ("st.shared.b8 [sm+15], 1;", "write"),
        ("red.shared.add.u32 [sm], 1;", "atomic update"),
        ("cp.async.ca.shared.global [sm], [data], 4; cp.async.wait_all;", "write"),
    ];
    for (access, noun) in uses {
        let unfenced = two_warps(access, &refill());
        unfenced.assert_fault(Race, NO_PROXY_FENCE);
        unfenced.assert_fault(Race, &format!("the earlier {noun}: warp 1 of rank 0, at PTX line"));
        assert_eq!(two_warps(&format!("{access} {FENCE}"), &refill()).result()[0], 11);
        assert_eq!(two_warps(access, &format!("{FENCE} {}", refill())).result()[0], 11);
    }
    assert_eq!(two_warps("ld.shared.b32 r0, [sm+16];", &refill()).result()[0], 11);
}

#[test]
fn a_proxy_fence_counts_only_on_the_path_between_the_accesses() {
    let unfenced = two_warps(READ, &refill());
    for place in [READ, "/* arrived */", "/* waiting */"] {
        unfenced.replacing(place, &format!("{FENCE} {place}")).assert_fault(Race, NO_PROXY_FENCE);
    }
    two_warps(&format!("{READ} fence.proxy.async.global;"), &refill())
        .assert_fault(Race, NO_PROXY_FENCE);
    two_warps(&format!("{READ} fence.acq_rel.gpu;"), &refill()).assert_fault(Race, NO_PROXY_FENCE);
}

#[test]
fn a_small_copy_must_land_before_its_proxy_fence() {
    let store = "cp.async.bulk.global.shared::cta.bulk_group [data], [sm], 16;
                 cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;";
    let (copy, landed) = ("cp.async.ca.shared.global [sm], [data+8], 4;", "cp.async.wait_all;");
    assert_eq!(two_warps(&format!("{copy} {landed} {FENCE}"), store).result()[0], 12);
    two_warps(&format!("{copy} {FENCE} {landed}"), store).assert_fault(Race, NO_PROXY_FENCE);
}

#[test]
fn relaxed_signals_in_a_block_need_fences() {
    let case = two_warps("st.shared.b32 [sm], 7;", &format!("{READ} st.global.b32 [data], r0;"));
    let relaxed_arrival = case.replacing("arrive.shared", "arrive.relaxed.cta.shared");
    let relaxed_wait = case.replacing("parity.shared", "parity.relaxed.cta.shared");
    let by_copies = case.replacing(
        "mbarrier.arrive.shared.b64 _, [bar];",
        "cp.async.mbarrier.arrive.noinc.shared.b64 [bar];",
    );
    for (weak, place) in
        [(relaxed_arrival, "[sm], 7;"), (relaxed_wait, "@!first ret;"), (by_copies, "[sm], 7;")]
    {
        weak.assert_fault(Race, UNORDERED);
        assert_eq!(weak.replacing(place, &format!("{place} fence.acq_rel.cta;")).result()[0], 7);
    }
}

const SET_UP: &str = "fence.mbarrier_init.release.cluster;";
const RELAXED_SYNC: &str = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;";
const ARRIVE: &str = "mbarrier.arrive.release.cluster";
const ACQUIRE: &str = "parity.acquire.cluster";
const RELEASE_OWN: &str = "fence.release.sync_restrict::shared::cta.cluster;";

/// Block 1 runs `earlier` and arrives in block 0, which waits for that and runs `later`. In both,
/// `r1` is the other block's `sm`.
fn two_blocks(earlier: &str, later: &str) -> Case {
    let body = format!(
        "mbarrier.init.shared.b64 [bar], 1; mbarrier.init.shared.b64 [bar+8], 1; {SET_UP} {RELAXED_SYNC}
         xor.b32 r0, rank, 1; mapa.shared::cluster.u32 r1, sm, r0; mapa.shared::cluster.u32 r2, bar, r0;
         setp.eq.u32 p0, rank, 0; @p0 bra LATER;
         {earlier}
         {ARRIVE}.shared::cluster.b64 _, [r2]; /* arrived */ bra END;
         LATER: {}
         {later}
         END: barrier.cluster.arrive; barrier.cluster.wait;",
        wait("bar", 0).replace("parity", ACQUIRE)
    );
    ptx(&body).threads(1).cluster(2).data(10..14)
}

fn remote_read() -> Case {
    two_blocks(
        "st.shared.b32 [sm], 7;",
        "ld.shared::cluster.b32 r0, [r1]; st.global.b32 [data], r0;",
    )
}

#[test]
fn both_sides_of_a_signal_between_blocks_need_cluster_scope() {
    let overwrite = two_blocks(READ, "st.shared::cluster.b32 [r1], 0; st.global.b32 [data], 7;");
    for case in [remote_read(), overwrite] {
        assert_eq!(case.result()[0], 7);
        for (old, new) in [
            (ARRIVE, "mbarrier.arrive"),
            (ARRIVE, "mbarrier.arrive.relaxed.cluster"),
            (ARRIVE, "fence.acq_rel.cta; mbarrier.arrive.relaxed.cluster"),
            (ARRIVE, "fence.acq_rel.cluster; mbarrier.arrive.relaxed.cta"),
            (ACQUIRE, "parity"),
            (ACQUIRE, "parity.relaxed.cluster"),
        ] {
            case.replacing(old, new).assert_fault(Race, UNORDERED_IN_CLUSTER);
        }
    }
}

#[test]
fn restricted_fences_pass_on_only_a_blocks_own_memory() {
    let with_fences = |case: Case| {
        case.replacing(ARRIVE, &format!("{RELEASE_OWN} mbarrier.arrive.relaxed.cluster"))
            .replacing(ACQUIRE, "parity.relaxed.cluster")
            .replacing("bra W; }", "bra W; } fence.acquire.sync_restrict::shared::cluster.cluster;")
    };
    assert_eq!(with_fences(remote_read()).result()[0], 7);
    let remote_write =
        two_blocks("st.shared::cluster.b32 [r1], 7;", &format!("{READ} st.global.b32 [data], r0;"));
    assert_eq!(remote_write.result()[0], 7);
    with_fences(remote_write).assert_fault(Race, UNORDERED_IN_CLUSTER);
}

#[test]
fn a_relaxed_cluster_barrier_orders_only_what_a_fence_has_released() {
    let case = ptx(&format!(
        "st.shared.b32 [sm], 7; {RELEASE_OWN} {RELAXED_SYNC}
         xor.b32 r0, rank, 1; mapa.shared::cluster.u32 r1, sm, r0;
         ld.shared::cluster.b32 r0, [r1]; st.global.b32 [data], r0; {RELAXED_SYNC}"
    ));
    let case = case.threads(1).cluster(2);
    assert_eq!(case.result()[0], 7);
    for weaker in ["", "bar.sync 0;", SET_UP, FENCE] {
        case.replacing(RELEASE_OWN, weaker).assert_fault(Race, UNORDERED_IN_CLUSTER);
    }
}

#[test]
fn another_blocks_mbarrier_must_have_been_released() {
    remote_read()
        .replacing(SET_UP, "")
        .assert_fault(Race, "the earlier mbarrier.init: warp 0 of rank 0");
}

#[test]
fn a_multicast_needs_the_fence_of_the_block_that_read() {
    let multicast = format!("{BULK_LOAD}.multicast::cluster [sm], [data], 16, [bar+8], 2;");
    let receive = format!(
        "mbarrier.arrive.expect_tx.shared.b64 _, [bar+8], 16; {} {READ} st.global.b32 [data+4], r0;",
        wait("bar+8", 0)
    );
    let case = |earlier: &str, later: &str| {
        two_blocks(&format!("{READ} {earlier}"), &format!("{later} {multicast}"))
            .replacing("/* arrived */", &receive)
    };
    assert_eq!(case(FENCE, "").result()[1], 10);
    assert_eq!(case("", "fence.proxy.async.shared::cluster;").result()[1], 10);
    case("", FENCE).assert_fault(Race, NO_PROXY_FENCE);
    case(FENCE, "").replacing(ARRIVE, "mbarrier.arrive").assert_fault(Race, UNORDERED_IN_CLUSTER);
}
