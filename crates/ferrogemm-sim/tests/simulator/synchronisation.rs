//! Barriers of every kind, and the reports of their misuse.

use ferrogemm_sim::FaultKind::{Deadlock, Race, Trap, Undefined};

use crate::harness::{Case, POISON, ptx, wait};

/// The second warp stores, and the first reads what it stored.
fn hand_over(signal: &str, await_signal: &str) -> Case {
    let body = format!(
        "@first mbarrier.init.shared.b64 [bar], 32; bar.sync 0;
         setp.lt.u32 p0, tid, 32; @p0 bra READ;
         st.shared.b32 [sm], 7; {signal} bar.sync 0; ret;
         READ: {await_signal} ld.shared.b32 r0, [sm]; st.global.b32 [mine], r0; bar.sync 0;"
    );
    ptx(&body).threads(64)
}

#[test]
fn a_named_barrier_orders_two_warps() {
    let case = hand_over("bar.arrive 1, 64;", "bar.sync 1, 64;");
    assert_eq!(case.result(), [7; 32]);
    case.assert_breaks_with("bar.sync 1, 64;", "");
    case.replacing("1, 64", "1, 96").assert_fault(Deadlock, "barrier 1, which has 2 of 3 warps");
    case.replacing("sync 1, 64", "sync 1, 96")
        .assert_fault(Undefined, "at a barrier that is gathering");
}

#[test]
fn an_mbarrier_orders_two_warps() {
    let case = hand_over("mbarrier.arrive.shared.b64 _, [bar];", &wait("bar", 0));
    assert_eq!(case.result(), [7; 32]);
    case.assert_breaks_with("[bar], 0;", "[bar], 1;");
    let report = "warps [0] of block [0, 0, 0] wait for parity 0 of the mbarrier at shared 0x400 of rank 0, \
                  which lacks 1 of 33 arrivals and 0 bytes";
    case.replacing("[bar], 32", "[bar], 33").assert_fault(Deadlock, report);
}

#[test]
fn misused_mbarriers_are_faults() {
    let arrive = "mbarrier.arrive.expect_tx.shared.b64 _, [bar], 16;";
    ptx(arrive).assert_fault(Undefined, "no initialised mbarrier");
    let init = "@first mbarrier.init.shared.b64 [bar], 1;";
    ptx(&format!("{init} {arrive}"))
        .assert_fault(Undefined, "than the 1 that the mbarrier expects");
    ptx(&format!("{init} st.shared.b64 [bar], 0; {arrive}"))
        .assert_fault(Undefined, "no initialised mbarrier");
    ptx("mbarrier.init.shared.b64 [bar], 0;").assert_fault(Undefined, "for 0 arrivals");
}

#[test]
fn a_block_barrier_does_not_wait_for_warps_that_exited() {
    let body = "setp.ge.u32 p0, tid, 32; @p0 ret; bar.sync 0; st.global.b32 [mine], 1;";
    assert_eq!(ptx(body).threads(96).result(), [1; 32]);
}

const CLUSTER_SYNC: &str = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;";

#[test]
fn blocks_of_a_cluster_read_each_other() {
    let case = ptx(&format!(
        "st.shared.b32 [sm], rank; /* publish */ {CLUSTER_SYNC}
         add.u32 r0, rank, 1; rem.u32 r0, r0, 3; mapa.shared::cluster.u32 r1, sm, r0;
         ld.shared::cluster.b32 r2, [r1]; mad.wide.u32 d0, rank, 4, data; st.global.b32 [d0], r2;
         /* stay */ {CLUSTER_SYNC}"
    ))
    .cluster(3);
    assert_eq!(case.result()[..4], [1, 2, 0, POISON]);
    case.assert_breaks_with(&format!("/* publish */ {CLUSTER_SYNC}"), "");
    case.assert_breaks_with(&format!("/* stay */ {CLUSTER_SYNC}"), "");
}

#[test]
fn an_exited_block_has_no_shared_memory() {
    let body = format!(
        "setp.eq.u32 p0, rank, 1; @p0 ret; {CLUSTER_SYNC}
         mapa.shared::cluster.u32 r1, sm, 1; st.shared::cluster.b32 [r1], 0;"
    );
    ptx(&body).cluster(2).assert_fault(Race, "after that block exited");
}

#[test]
fn an_asynchronous_store_signals_the_other_block() {
    let waiting = wait("bar", 0).replace("parity", "parity.acquire.cluster");
    let case = ptx(&format!(
        "mbarrier.init.shared.b64 [bar], 1; {CLUSTER_SYNC}
         xor.b32 r0, rank, 1; mapa.shared::cluster.u32 r1, sm, r0; mapa.shared::cluster.u32 r2, bar, r0;
         st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [r1], {{9, rank}}, [r2];
         mbarrier.arrive.expect_tx.shared.b64 _, [bar], 8; {waiting}
         ld.shared.b64 d1, [sm]; mad.wide.u32 d0, rank, 8, data; st.global.b64 [d0], d1;"
    ));
    let case = case.threads(1).cluster(2);
    assert_eq!(case.result()[..4], [9, 1, 9, 0]);
    case.assert_breaks_with(&waiting, "");
}

#[test]
fn resident_blocks_can_poll_for_each_other() {
    let case = ptx("red.release.gpu.global.add.u32 [data], 1; mov.u32 r1, %nctaid.x;
         SPIN: ld.acquire.gpu.global.u32 r0, [data]; setp.lt.u32 p0, r0, r1; @p0 bra SPIN;");
    let case = case.threads(1).data([0]);
    assert_eq!(case.clone().blocks(4).result(), [4]);
    // The device has four SMs, so the fifth block never starts.
    let fault = case.blocks(5).run(0).unwrap_err();
    assert!(fault.kind() == Deadlock && fault.to_string().contains("spin"), "{fault}");
}

#[test]
fn a_dependent_launch_must_wait_before_it_touches_global_memory() {
    let body = "setp.lt.u32 p0, tid, 32; @!p0 griddepcontrol.wait; bar.sync 0; @p0 st.global.b32 [mine], 1;";
    let mut case = ptx(body).threads(64);
    case.launch.dependent = true;
    assert_eq!(case.result(), [1; 32]);
    case.replacing("bar.sync 0;", "").assert_fault(Race, "before griddepcontrol.wait");
}

#[test]
fn warps_cannot_take_more_registers_than_the_block_has() {
    let case = ptx(
        "setp.lt.u32 p0, tid, 128; @p0 setmaxnreg.dec.sync.aligned.u32 40; @!p0 setmaxnreg.inc.sync.aligned.u32 232;",
    );
    let case = case.threads(384);
    assert_eq!(case.result(), [POISON; 32]);
    case.replacing("232", "240").assert_fault(Deadlock, "of the block's 64512 registers");
    let two_blocks = case.replacing("[136]) {", "[136]) .minnctapersm 2 {");
    two_blocks.assert_fault(Deadlock, "of the block's 30720 registers");
}

#[test]
fn a_trap_names_its_lanes() {
    ptx("@first trap;").assert_fault(Trap, "lanes 0x1 ");
}
