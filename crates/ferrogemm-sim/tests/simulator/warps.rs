//! Divergence, and the instructions that exchange values within a warp.

use ferrogemm_sim::FaultKind;

use crate::harness::{POISON, ptx};

#[track_caller]
fn check(snippet: &str, expected: impl Fn(u32) -> u32) {
    let found = ptx(&format!("{snippet}; st.global.b32 [mine], r0;")).result();
    assert_eq!(found, (0..32).map(expected).collect::<Vec<_>>(), "{snippet}");
}

#[test]
fn shuffles_respect_their_segments() {
    check("shfl.sync.bfly.b32 r0, tid, 5, 31, -1", |lane| lane ^ 5);
    check("shfl.sync.idx.b32 r0, tid, 10, 0x181f, -1", |lane| lane / 8 * 8 + 2);
    check(
        "shfl.sync.up.b32 r0, tid, 3, 0x1800, -1",
        |lane| if lane % 8 < 3 { lane } else { lane - 3 },
    );
    check("shfl.sync.down.b32 r0|p0, tid, 3, 31, -1; @!p0 mov.u32 r0, 99", |lane| {
        if lane < 29 { lane + 3 } else { 99 }
    });
}

#[test]
fn votes_and_reductions() {
    check("setp.lt.u32 p0, tid, 5; vote.sync.ballot.b32 r0, !p0, -1", |_| !0x1f);
    check("vote.sync.any.pred p0, first, -1; selp.u32 r0, 1, 0, p0", |_| 1);
    check("vote.sync.all.pred p0, first, -1; selp.u32 r0, 1, 0, p0", |_| 0);
    check("and.b32 r1, tid, 3; match.any.sync.b32 r0, r1, -1", |lane| 0x1111_1111 << (lane % 4));
    check("sub.s32 r1, tid, 7; redux.sync.min.s32 r0, r1, -1", |_| -7i32 as u32);
    check(
        "setp.lt.u32 p0, tid, 16; selp.b32 r1, 0xffff, 0xffff0000, p0; redux.sync.add.u32 r0, tid, r1",
        |lane| {
            if lane < 16 { 120 } else { 376 }
        },
    );
    check("elect.sync _|p0, -1; selp.u32 r0, 1, 0, p0", |lane| u32::from(lane == 0));
}

#[test]
fn lanes_meet_again_after_a_branch_that_lies_past_the_join() {
    check(
        "and.b32 r1, tid, 1; setp.eq.u32 p0, r1, 1; mov.u32 r2, 10; @p0 bra ODD;
         JOIN: shfl.sync.bfly.b32 r0, r2, 1, 31, -1; bra END;
         ODD: activemask.b32 r2; bra JOIN;
         END: ",
        |lane| if lane % 2 == 0 { 0xaaaa_aaaa } else { 10 },
    );
}

#[test]
fn exited_lanes_are_not_awaited_and_give_poison() {
    let body = "setp.ge.u32 p0, tid, 4; @p0 bra OUT; shfl.sync.down.b32 r0, tid, 1, 31, -1; st.global.b32 [mine], r0; OUT:";
    assert_eq!(ptx(body).result()[..4], [1, 2, 3, POISON]);
}

#[test]
fn a_lane_that_sleeps_lets_its_neighbours_run() {
    let body = format!(
        "@first mbarrier.init.shared.b64 [bar], 31; bar.warp.sync -1; @!first bra OTHERS;
         {} st.global.b32 [mine], 1; ret;
         OTHERS: mbarrier.arrive.shared.b64 _, [bar];",
        crate::harness::wait("bar", 0)
    );
    assert_eq!(ptx(&body).result()[0], 1);
}

#[test]
fn misused_masks_are_faults() {
    ptx("bar.warp.sync 1;")
        .assert_fault(FaultKind::Undefined, "lane 1 is not in its own member mask");
    ptx("@first bar.warp.sync -1;").assert_fault(FaultKind::Undefined, "skip an instruction");
    ptx("@first bar.sync 0;").assert_fault(FaultKind::Undefined, "only some lanes");
}
