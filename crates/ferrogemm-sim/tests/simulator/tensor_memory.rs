//! tcgen05: its rules, and small products. `triton/check.py` tests the layouts independently.

use ferrogemm::{E4M3, bf16};
use ferrogemm_sim::FaultKind::{Deadlock, OutOfBounds, Race, Undefined};

use crate::harness::{Case, POISON, ptx, wait};

const SYNC: &str = "tcgen05.fence::before_thread_sync;
    barrier.cluster.arrive; barrier.cluster.wait; tcgen05.fence::after_thread_sync;";
const FREE: &str = "@p0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 r0, 32;";
const WAIT_FOR_LOAD: &str = "tcgen05.wait::ld.sync.aligned;";

/// A warpgroup with 32 columns from `r0`, of which a warp's own lanes start at `r1`.
fn with_columns(body: &str) -> Case {
    let body = format!(
        "setp.lt.u32 p0, tid, 32; @first mbarrier.init.shared::cta.b64 [bar], 1;
         @p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [bar+8], 32; {SYNC}
         ld.shared.b32 r0, [bar+8]; shr.u32 r1, tid, 5; mad.lo.u32 r1, r1, 0x200000, r0;
         {body} {SYNC} {FREE}"
    );
    ptx(&body).replacing("sm_90a", "sm_100a").threads(128)
}

/// Thread `t` stores `t` in column 1 and `t + 1000` in column 0, then loads with another shape.
fn store_and_load(load: &str) -> Case {
    let body = format!(
        "add.u32 r2, tid, 1000; tcgen05.st.sync.aligned.32x32b.x2.b32 [r1], {{r2, tid}};
         tcgen05.wait::st.sync.aligned; tcgen05.ld.sync.aligned.{load}; {WAIT_FOR_LOAD}
         st.global.b32 [mine], r4;"
    );
    with_columns(&body).data([0; 128])
}

#[test]
fn loads_place_cells_by_their_shape() {
    let second_rows = store_and_load("16x256b.x1.b32 {r5, r6, r7, r4}, [r1+0x100000]");
    let cell = |t: u32| if t.is_multiple_of(4) { t / 32 * 32 + 24 + t % 32 / 4 } else { POISON };
    assert_eq!(second_rows.result(), (0..128).map(cell).collect::<Vec<_>>());
    let halves = store_and_load("16x32bx2.x1.b32 {r4}, [r1], 1");
    let cell = |t: u32| if t % 32 < 16 { t + 1000 } else { t - 16 };
    assert_eq!(halves.result(), (0..128).map(cell).collect::<Vec<_>>());
}

#[test]
fn accesses_stay_in_the_warps_lanes_and_the_allocation() {
    let case = store_and_load("32x32b.x1.b32 {r4}, [r1]");
    case.replacing("{r4}, [r1]", "{r4}, [r0]").assert_fault(OutOfBounds, "this warp reaches");
    case.replacing("{r4}, [r1]", "{r4}, [r1+32]").assert_fault(OutOfBounds, "has allocated");
    case.replacing("tcgen05.wait::st.sync.aligned;", "").assert_fault(Race, "still in flight");
    case.replacing(WAIT_FOR_LOAD, "").assert_fault(Race, "freed under a tcgen05.ld");
}

#[test]
fn allocations_follow_the_rules() {
    let case = with_columns("");
    let alloc = |count| {
        format!("@p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [bar+8], {count};")
    };
    case.replacing(FREE, "").assert_fault(Undefined, "keeps tensor memory");
    case.replacing("r0, 32", "r0, 64").assert_fault(Undefined, "not an allocation");
    case.replacing(&alloc(32), &alloc(48)).assert_fault(Undefined, "48 columns");
    case.replacing(FREE, &alloc(64)).assert_fault(Undefined, "larger than an earlier one");
    case.replacing(&alloc(32), &alloc(512).repeat(2)).assert_fault(Deadlock, "its own block holds");
    let late =
        format!("@p0 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; {}", alloc(32));
    case.replacing(FREE, &late).assert_fault(Undefined, "permit");
    case.replacing("group::1", "group::2").assert_fault(Undefined, "in a cluster of 1");
    case.replacing("dealloc.cta_group::1", "dealloc.cta_group::2").assert_fault(Undefined, "mixes");
    let pair = case.replacing("group::1", "group::2").cluster(2);
    let only_one_allocates = pair.replacing(
        "setp.lt.u32 p0, tid, 32;",
        "mad.lo.u32 r2, rank, 32, tid; setp.lt.u32 p0, r2, 32;",
    );
    only_one_allocates.assert_fault(Deadlock, "rank 1 to allocate");
}

const COLUMNS: usize = 16;
/// Words for each block: 128 rows each of A and of B, then 128 words of scales for each.
const IMAGE: usize = 2 * 1024 + 2 * 128;
const PLAIN: &str = "@p1 tcgen05.mma.cta_group::1.kind::f16 [r0], d0, d1, r3, p2;";

fn a(row: usize, k: usize) -> f32 {
    ((row * 7 + k * 3 + row * k / 5) % 11) as f32 - 5.0
}

fn b(column: usize, k: usize) -> f32 {
    ((column * 5 + k * k) % 13) as f32 - 6.0
}

/// The exponent of a row's or a column's scale number `id`.
fn exponent(index: usize, id: usize) -> i32 {
    ((index + index / 32 + 2 * id) % 5) as i32 - 2
}

/// Multiplies twice into one accumulator. Operands are K-major without a swizzle.
fn product(blocks: usize, descriptor: u32, mma: &str, encode: fn(f32) -> Vec<u8>) -> Case {
    let mut bytes = vec![0; 4 * IMAGE * blocks];
    for (rank, image) in bytes.chunks_mut(4 * IMAGE).enumerate() {
        let size = encode(0.0).len();
        for (row, k) in (0..128).flat_map(|row| (0..32 / size).map(move |k| (row, k))) {
            let at = row / 8 * 256 + row % 8 * 16 + k * size / 16 * 128 + k * size % 16;
            image[at..][..size].copy_from_slice(&encode(a(128 * rank + row, k)));
            image[4096 + at..][..size]
                .copy_from_slice(&encode(b(COLUMNS / blocks * rank + row, k)));
            let at = 16 * (row % 32) + 4 * (row / 32) + k % 4;
            image[8192 + at] = (127 + exponent(128 * rank + row, k % 4)) as u8;
            image[8704 + at] = (127 + exponent(row, k % 4)) as u8;
        }
    }
    let copy = (0..IMAGE / 128).map(|part| {
        format!("ld.global.b32 r4, [mine+{0}]; st.shared.b32 [r2+{0}], r4;", 512 * part)
    });
    let read_back = (0..COLUMNS).map(|column| {
        format!("tcgen05.ld.sync.aligned.32x32b.x1.b32 {{r4}}, [r1+{column}]; st.global.b32 [mine+{}], r4;", 512 * column)
    });
    let body = format!(
        "mad.wide.u32 mine, rank, {}, mine; mad.lo.u32 r2, tid, 4, sm; {}
         fence.proxy.async; {SYNC}
         bfe.u32 r2, sm, 4, 14; cvt.u64.u32 d0, r2; add.u64 d2, d0, 0x400800000200;
         add.u64 d3, d2, 32; add.u64 d0, d0, 0x401000080000; add.u64 d1, d0, 256;
         or.b32 r2, tid, rank; setp.eq.u32 p1, r2, 0; mov.b32 r3, {descriptor};
         setp.ne.u32 p2, 0, 0; {mma} setp.eq.u32 p2, 0, 0; {}
         mov.b16 h0, {};
         @p1 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [bar], h0;
         {} tcgen05.fence::after_thread_sync; /* results */ {} {WAIT_FOR_LOAD}",
        4 * IMAGE,
        copy.collect::<String>(),
        &mma[mma.find("@p1 tcgen05.mma").unwrap()..],
        (1 << blocks) - 1,
        wait("bar", 0),
        read_back.collect::<String>(),
    );
    let case =
        with_columns(&body).data(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)));
    case.replacing("group::1", &format!("group::{blocks}")).cluster(blocks as u32)
}

#[track_caller]
fn assert_product(case: &Case, depth: usize, scale: impl Fn(usize, usize) -> f32) {
    for (rank, words) in case.result().chunks(IMAGE).enumerate() {
        for (index, &word) in words[..128 * COLUMNS].iter().enumerate() {
            let (row, column) = (128 * rank + index % 128, index / 128);
            let sum: f32 = (0..depth).map(|k| a(row, k) * b(column, k)).sum();
            assert_eq!(f32::from_bits(word), 2.0 * sum * scale(row, column), "at {row}, {column}");
        }
    }
}

fn bf16_product(blocks: usize) -> Case {
    let descriptor = (8 * blocks as u32) << 24 | 2 << 17 | 1 << 10 | 1 << 7 | 1 << 4;
    product(blocks, descriptor, PLAIN, |value| bf16::from_f32(value).to_le_bytes().into())
}

/// Takes scale 2 of A's words and scale 1 of B's.
fn scaled_product(blocks: usize) -> Case {
    let descriptor = 2 << 29 | (blocks as u32) << 27 | 1 << 23 | 2 << 17 | 1 << 4;
    let mma = "@p1 tcgen05.cp.cta_group::1.32x128b.warpx4 [r0+16], d2;
        @p1 tcgen05.cp.cta_group::1.32x128b.warpx4 [r0+20], d3;
        @p1 tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [r0], d0, d1, r3, [r0+16], [r0+20], p2;";
    product(blocks, descriptor, mma, |value| vec![E4M3::from_f32(value).to_bits()])
}

#[test]
fn one_block_or_a_pair_multiplies() {
    for blocks in [1, 2] {
        assert_product(&bf16_product(blocks), 16, |_, _| 1.0);
        let scale = |row, column| 2f32.powi(exponent(row, 2) + exponent(column, 1));
        assert_product(&scaled_product(blocks), 32, scale);
    }
}

#[test]
fn products_need_their_waits_and_fences() {
    let case = bf16_product(2);
    case.assert_breaks_with(&wait("bar", 0), "");
    let unfenced = case.replacing("tcgen05.fence::after_thread_sync; /* results */", "");
    unfenced.assert_fault(Race, "no tcgen05.fence::after_thread_sync");
    case.replacing("fence.proxy.async;", "").assert_fault(Race, "no fence.proxy.async");
    case.assert_breaks_with("mov.b16 h0", "@p1 st.shared.b32 [sm], 0; mov.b16 h0");

    let load = format!(
        "tcgen05.ld.sync.aligned.32x32b.x1.b32 {{r4}}, [r1]; {WAIT_FOR_LOAD} fence.proxy.async;"
    );
    let unreleased = case
        .replacing("fence.proxy.async;", &load)
        .replacing("tcgen05.fence::before_thread_sync;", "");
    unreleased.assert_fault(Race, "no tcgen05.fence::before_thread_sync");
    let overlapping = case.replacing("setp.eq.u32 p2, 0, 0;", "add.u32 r0, r0, 8;");
    overlapping.assert_fault(Race, "meets a tcgen05.mma that is still in flight");
    let early_copy = "@p1 tcgen05.cp.cta_group::1.32x128b.warpx4 [r0+20], d2; mov.b16 h0";
    scaled_product(1).replacing("mov.b16 h0", early_copy).assert_fault(Race, "still in flight");
}

#[test]
fn descriptors_are_checked() {
    let case = bf16_product(2);
    let with_flipped = |bits: u32| {
        case.replacing("setp.ne.u32 p2", &format!("xor.b32 r3, r3, {bits}; setp.ne.u32 p2"))
    };
    with_flipped(1 << 17).assert_fault(Undefined, "256x24 for cta_group::2");
    with_flipped(1 << 23).assert_fault(Undefined, "reserved bits");
    with_flipped(1 << 7).assert_fault(Undefined, "f16 with bf16");
    case.replacing("0x401000080000", "0x1000080000")
        .assert_fault(Undefined, "no tcgen05 matrix descriptor");
}
