//! `cp.async`, bulk copies and tensor copies.

use ferrogemm::internals::{Swizzle, TensorMapSpec};
use ferrogemm_sim::FaultKind::{Deadlock, Misaligned, OutOfBounds, Race, Undefined};

use crate::harness::{Case, POISON, ptx, wait, word_map};

/// Copies word `tid` of shared memory over word `tid` of the buffer.
const DUMP: &str = "mad.lo.u32 r9, tid, 4, sm; ld.shared.b32 r9, [r9]; st.global.b32 [mine], r9;";
const LOAD: &str = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes";

#[test]
fn small_copies_land_only_when_awaited() {
    let case = ptx(
        "cp.async.ca.shared.global [sm], [data], 4; cp.async.commit_group;
         cp.async.cg.shared.global [sm+16], [data+16], 16, 4; cp.async.commit_group;
         cp.async.wait_group 1; ld.shared.b32 r0, [sm]; ld.shared.b32 r1, [sm+16];
         cp.async.wait_all; ld.shared.v2.b32 {r2, r3}, [sm+16]; st.global.v4.b32 [data], {r0, r1, r2, r3};",
    );
    assert_eq!(case.threads(1).data(10..18).result()[..4], [10, POISON, 14, 0]);
}

#[test]
fn a_short_copy_is_held_to_its_full_size() {
    let case = ptx("cp.async.cg.shared.global [sm], [data+16], 16, 4; cp.async.wait_all;
         ld.shared.b64 d0, [sm]; st.global.b64 [data], d0;")
    .threads(1);
    assert_eq!(case.clone().data(10..18).result()[..2], [14, 0]);
    case.clone().data(10..17).assert_fault(OutOfBounds, "read of 16 bytes at offset 16");
    // One that reads nothing still needs an address inside an allocation.
    let empty = case.replacing("16, 4;", "16, 0;");
    assert_eq!(empty.clone().data(10..15).result()[..2], [0, 0]);
    empty.data(10..14).assert_fault(OutOfBounds, "at offset 16 of an allocation of 16");
}

#[test]
fn small_copies_can_arrive_at_an_mbarrier() {
    let waiting = wait("bar", 0);
    let case = ptx(&format!(
        "@first mbarrier.init.shared.b64 [bar], 32; bar.sync 0; xor.b32 r0, tid, 31; mad.lo.u32 r0, r0, 4, sm;
         cp.async.ca.shared.global [r0], [mine], 4; cp.async.mbarrier.arrive.noinc.shared.b64 [bar]; {waiting} {DUMP}"
    ));
    let case = case.data(0..32);
    assert!(case.result().into_iter().eq((0..32).rev()));
    case.assert_breaks_with(&waiting, "");
    case.replacing(".noinc", "").assert_fault(Deadlock, "lacks 32 of 32 arrivals");
}

/// Runs `copy`, which must bring `bytes`, and dumps that many bytes of shared memory.
fn load(copy: &str, bytes: u32) -> Case {
    let waiting = wait("bar", 0);
    let body = format!(
        "@first mbarrier.init.shared.b64 [bar], 1; bar.sync 0;
         @first mbarrier.arrive.expect_tx.shared.b64 _, [bar], {bytes}; @first {copy}; {waiting} {DUMP}"
    );
    ptx(&body).threads(bytes / 4)
}

#[test]
fn a_linear_load_counts_its_bytes() {
    let copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [sm], [data+16], 32, [bar]";
    let case = load(copy, 32).data(0..12);
    assert!(case.result()[..8].iter().copied().eq(4..12));
    case.assert_breaks_with(&wait("bar", 0), "");
    case.replacing("[bar], 32;", "[bar], 48;")
        .assert_fault(Deadlock, "0 of 1 arrivals and 16 bytes");
    case.replacing("data+16", "data+32").assert_fault(OutOfBounds, "on completion");
    case.replacing("data+16", "data+8").assert_fault(Misaligned, "global side");
}

#[test]
fn a_tensor_load_fills_with_zeros_outside_the_tensor() {
    let case = load(&format!("{LOAD} [sm], [map, {{4, -1}}], [bar]"), 64).data(1..=16);
    let case =
        case.map(TensorMapSpec { sizes: [7, 2, 0, 0, 0], ..word_map(8, 2, [8, 2], Swizzle::None) });
    assert_eq!(case.result(), [0, 0, 0, 0, 0, 0, 0, 0, 5, 6, 7, 0, 0, 0, 0, 0]);
    case.replacing("{4, -1}", "{1, 0}").assert_fault(Misaligned, "first column");
    case.replacing("[sm], [map", "[sm+64], [map").assert_fault(Misaligned, "128-byte");
    case.replacing("[map,", "[data,").data(0..32).assert_fault(Undefined, "not a tensor map");
}

#[test]
fn swizzles_permute_the_chunks_of_each_row() {
    for (swizzle, columns) in
        [(Swizzle::Bytes32, 8), (Swizzle::Bytes64, 16), (Swizzle::Bytes128, 32)]
    {
        let map = word_map(columns.into(), 16, [columns, 16], swizzle);
        let found = load(&format!("{LOAD} [sm], [map, {{0, 0}}], [bar]"), 64 * columns)
            .data(0..16 * columns)
            .map(map)
            .result();
        for word in 0..16 * columns {
            let (row, chunk) = (word / columns, word % columns / 4);
            // The pattern steps once for each 128 bytes.
            let moved = chunk ^ (row * columns / 32 % (columns / 4));
            assert_eq!(found[(row * columns + 4 * moved + word % 4) as usize], word, "{swizzle:?}");
        }
    }
}

#[test]
fn a_multicast_reaches_the_blocks_in_its_mask() {
    let waiting = wait("bar", 0);
    let case = ptx(&format!(
        "mbarrier.init.shared.b64 [bar], 1; barrier.cluster.arrive; barrier.cluster.wait;
         setp.eq.u32 p0, rank, 1; @p0 {LOAD}.multicast::cluster [sm], [map, {{0, 0}}], [bar], 5;
         @p0 bra REPORT; mbarrier.arrive.expect_tx.shared.b64 _, [bar], 16; {waiting}
         REPORT: ld.shared.b32 r0, [sm+4]; mad.wide.u32 d0, rank, 4, data; st.global.b32 [d0+16], r0;"
    ));
    assert_eq!(case.threads(1).cluster(3).data(10..17).result()[4..], [11, POISON, 11]);
}

/// Stores a box of 4 by 2 ones at row 1 of a tensor of 3 by 2, then reuses the box.
fn store() -> Case {
    let case = ptx(
        "st.shared.v4.f32 [sm], {1.0, 1.0, 1.0, 1.0}; st.shared.v4.f32 [sm+16], {1.0, 1.0, 1.0, 1.0};
         fence.proxy.async; cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [map, {0, 1}], [sm];
         cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; st.shared.b32 [sm], 0;",
    );
    let mut map = word_map(4, 2, [4, 2], Swizzle::None);
    map.sizes[0] = 3;
    case.threads(1).data([2f32.to_bits(); 12]).map(map)
}

fn floats(words: Vec<u32>) -> Vec<f32> {
    words.into_iter().map(f32::from_bits).collect()
}

#[test]
fn a_tensor_store_is_clipped_and_can_add() {
    assert_eq!(floats(store().result()), [2., 2., 2., 2., 1., 1., 1., 2., 2., 2., 2., 2.]);
    let adding = store().replacing("cp.async.bulk.tensor.2d", "cp.reduce.async.bulk.tensor.2d.add");
    assert_eq!(floats(adding.result())[3..8], [2., 3., 3., 3., 2.]);
    store().replacing("{0, 1}", "{0, -1}").assert_fault(Undefined, "negative coordinate");
}

#[test]
fn a_tensor_store_needs_its_fence_and_its_wait() {
    store().replacing("fence.proxy.async;", "").assert_fault(Race, "no fence.proxy.async");
    let wait = "cp.async.bulk.wait_group.read 0;";
    store().replacing(wait, "").assert_fault(Race, "the block exits while a bulk store");
    let reuse = "st.shared.b32 [sm], 0;";
    let reused_early = store().replacing(&format!("{wait} {reuse}"), &format!("{reuse} {wait}"));
    assert_eq!(reused_early.result()[4..7], [POISON; 3]);
}

#[test]
fn a_copied_map_can_be_edited() {
    let waiting = wait("bar", 0);
    let case = ptx(&format!(
        "mad.wide.u32 d0, tid, 4, map; ld.b32 r0, [d0]; st.global.b32 [mine+256], r0; bar.sync 0; @!first ret;
         add.u64 map, data, 256; add.u64 d0, data, 16;
         tensormap.replace.tile.global_address.global.b1024.b64 [map], d0;
         tensormap.replace.tile.global_dim.global.b1024.b32 [map], 0, 2;
         tensormap.replace.tile.global_stride.global.b1024.b64 [map], 0, 32;
         fence.proxy.tensormap::generic.release.gpu; fence.proxy.tensormap::generic.acquire.gpu [map], 128;
         mbarrier.init.shared.b64 [bar], 1; mbarrier.arrive.expect_tx.shared.b64 _, [bar], 16;
         {LOAD} [sm], [map, {{0, 1}}], [bar]; {waiting}
         ld.shared.v4.b32 {{r0, r1, r2, r3}}, [sm]; st.global.v4.b32 [data], {{r0, r1, r2, r3}};"
    ));
    let case = case.data(0..96).map(word_map(4, 2, [4, 1], Swizzle::None));
    assert_eq!(case.result()[..4], [12, 13, 0, 0]);
}
