//! `ldmatrix`, `stmatrix` and wgmma. The layouts here restate the ISA's canonical layouts.

use ferrogemm::{E4M3, bf16, f16};
use ferrogemm_sim::FaultKind::{Deadlock, Race, Undefined};

use crate::harness::{Case, ptx};

#[test]
fn matrix_loads_and_stores_can_transpose() {
    // Element (row, column) of the one matrix holds 8 row + column.
    let case = ptx("ld.global.b32 r0, [mine]; mad.lo.u32 r1, tid, 16, sm;
         stmatrix.sync.aligned.m8n8.x1.shared.b16 [r1], {r0};
         ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {r0}, [r1]; st.global.b32 [mine], r0;");
    let case = case.data((0..32).map(|lane| (2 * lane + 1) << 16 | (2 * lane)));
    let transposed = (0..32).map(|lane| (16 * (lane % 4) + lane / 4) * 0x1_0001 + (8 << 16));
    assert_eq!(case.result(), transposed.collect::<Vec<_>>());
    let stored_transposed = case.replacing(".trans", "").replacing("stmatrix", "stmatrix.trans");
    assert_eq!(stored_transposed.result(), case.result());
}

const B_START: usize = 8192;
const IMAGE_BYTES: usize = 16384;

#[derive(Clone, Copy, Debug)]
struct Layout {
    ty: &'static str,
    /// The swizzle in bytes, or 16 for none.
    span: usize,
    mn_major: bool,
}

impl Layout {
    fn element_bytes(self) -> usize {
        self.encode(0.0).len()
    }

    fn encode(self, value: f32) -> Vec<u8> {
        match self.ty {
            "e4m3" => vec![E4M3::from_f32(value).to_bits()],
            "bf16" => bf16::from_f32(value).to_le_bytes().into(),
            "f16" => f16::from_f32(value).to_le_bytes().into(),
            _ => value.to_le_bytes().into(),
        }
    }

    /// The leading and stride byte offsets.
    fn steps(self) -> (usize, usize) {
        if self.span == 16 { (128, 256) } else { (2048, 1024) }
    }

    fn offset(self, row: usize, k: usize) -> usize {
        let (size, span, (leading, stride)) = (self.element_bytes(), self.span, self.steps());
        let linear = match (self.mn_major, span) {
            (false, 16) => {
                row % 8 * 16 + row / 8 * stride + k * size % 16 + k * size / 16 * leading
            }
            (false, _) => row % 8 * span + row / 8 * stride + k * size,
            (true, 16) => row % 8 * size + row / 8 * stride + k % 8 * 16 + k / 8 * leading,
            (true, _) => {
                row * size % span + row * size / span * leading + k % 8 * span + k / 8 * stride
            }
        };
        linear ^ (linear / 128 % (span / 16) * 16)
    }

    fn descriptor_fields(self) -> u64 {
        let mode = [16, 128, 64, 32].iter().position(|&span| span == self.span).unwrap();
        let (leading, stride) = self.steps();
        (mode << 62 | stride >> 4 << 32 | leading >> 4 << 16) as u64
    }
}

fn a(row: usize, k: usize) -> f32 {
    ((row * 7 + k * 3 + row * k / 5) % 11) as f32 - 5.0
}

fn b(column: usize, k: usize) -> f32 {
    ((column * 5 + k * k) % 13) as f32 - 6.0
}

/// Computes `1 + A B` for a B of 16 columns. Each thread stores its 8 accumulators in a row.
fn product(layout: Layout) -> Case {
    let depth = 32 / layout.element_bytes();
    let mut image = vec![0xff; IMAGE_BYTES];
    for (start, rows, value) in [(0, 64, a as fn(_, _) -> _), (B_START, 16, b)] {
        for (row, k) in (0..rows).flat_map(|row| (0..depth).map(move |k| (row, k))) {
            let bytes = layout.encode(value(row, k));
            image[start + layout.offset(row, k)..][..bytes.len()].copy_from_slice(&bytes);
        }
    }
    let (ty, fields, major) = (layout.ty, layout.descriptor_fields(), u8::from(layout.mn_major));
    let majors = if depth == 16 { format!(", {major}, {major}") } else { String::new() };
    let ones: String = (0..8).map(|at| format!("mov.f32 r{at}, 1.0;")).collect();
    let body = format!(
        "mul.lo.u32 r8, tid, 4;
         FILL: cvt.u64.u32 d0, r8; add.u64 d0, d0, data; ld.global.b32 r9, [d0]; add.u32 r10, r8, sm;
         st.shared.b32 [r10], r9; add.u32 r8, r8, 512; setp.lt.u32 p0, r8, {IMAGE_BYTES}; @p0 bra FILL;
         fence.proxy.async; bar.sync 0;
         shr.u32 r8, sm, 4; cvt.u64.u32 d0, r8; or.b64 d0, d0, {fields:#x}; add.u64 d1, d0, {}; {ones}
         wgmma.fence.sync.aligned;
         wgmma.mma_async.sync.aligned.m64n16k{depth}.f32.{ty}.{ty} {{r0, r1, r2, r3, r4, r5, r6, r7}}, d0, d1, 1, 1, 1{majors};
         wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
         mad.wide.u32 d2, tid, 32, data; st.global.v4.b32 [d2], {{r0, r1, r2, r3}}; st.global.v4.b32 [d2+16], {{r4, r5, r6, r7}};",
        B_START / 16
    );
    ptx(&body).threads(128).data(image.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)))
}

#[track_caller]
fn assert_computes(case: &Case, layout: Layout, finish: fn(f32) -> f32) {
    for (index, &found) in case.result()[..1024].iter().enumerate() {
        let (thread, register) = (index / 8, index % 8);
        let row = thread / 32 * 16 + thread % 32 / 4 + register % 4 / 2 * 8;
        let column = register / 4 * 8 + thread % 4 * 2 + register % 2;
        let sum = (0..32 / layout.element_bytes()).map(|k| a(row, k) * b(column, k)).sum();
        assert_eq!(f32::from_bits(found), finish(sum), "({row}, {column}) with {layout:?}");
    }
}

#[test]
fn every_type_swizzle_and_major_axis_multiplies() {
    for (ty, mn_major) in
        [("e4m3", false), ("tf32", false), ("f16", false), ("bf16", false), ("bf16", true)]
    {
        for span in [16, 32, 64, 128] {
            let layout = Layout { ty, span, mn_major };
            assert_computes(&product(layout), layout, |sum| 1.0 + sum);
        }
    }
}

const FP8: Layout = Layout { ty: "e4m3", span: 16, mn_major: false };
const FENCE: &str = "wgmma.fence.sync.aligned;";
const WAIT: &str = "wgmma.wait_group.sync.aligned 0;";

#[test]
fn a_product_can_overwrite_and_negate() {
    assert_computes(&product(FP8).replacing("d1, 1, 1, 1", "d1, 0, -1, 1"), FP8, |sum| -sum);
}

#[test]
fn a_can_come_from_registers_which_then_must_rest() {
    // Lanes 0 to 15 point at the warp's rows, and the others at the second halves of those rows.
    let load = "shr.u32 r8, tid, 5; mad.lo.u32 r8, r8, 512, sm; and.b32 r9, tid, 7; mad.lo.u32 r8, r9, 16, r8;
                bfe.u32 r9, tid, 3, 1; mad.lo.u32 r8, r9, 256, r8; bfe.u32 r9, tid, 4, 1; mad.lo.u32 r8, r9, 128, r8;
                ldmatrix.sync.aligned.m8n8.x4.shared.b16 {r10, r11, r12, r13}, [r8];";
    let case = product(FP8)
        .replacing(FENCE, &format!("{load} {FENCE}"))
        .replacing("d0, d1, 1", "{r10, r11, r12, r13}, d1, 1");
    assert_computes(&case, FP8, |sum| 1.0 + sum);
    case.replacing(WAIT, &format!("mov.b32 r11, 0; {WAIT}"))
        .assert_fault(Race, "a fragment of A is overwritten");
}

#[test]
fn accumulators_in_flight_may_only_be_renamed() {
    let renamed = product(FP8).replacing(WAIT, &format!("mov.b32 r9, r3; {WAIT} mov.b32 r3, r9;"));
    assert_computes(&renamed, FP8, |sum| 1.0 + sum);
    for early in ["", "wgmma.wait_group.sync.aligned 1;"] {
        product(FP8).replacing(WAIT, early).assert_fault(Race, "an accumulator is touched");
    }
}

#[test]
fn operands_are_read_until_the_wait() {
    let case =
        product(FP8).replacing(WAIT, &format!("bar.sync 0; red.shared.and.b32 [sm], 0; {WAIT}"));
    let found = case.result();
    assert!(f32::from_bits(found[0]).is_nan(), "the overwritten row is spoilt");
    assert!(!f32::from_bits(found[2]).is_nan(), "the other rows are not");
}

#[test]
fn a_product_needs_its_fences_and_its_whole_warpgroup() {
    let case = product(FP8);
    case.replacing(FENCE, "").assert_fault(Race, "no wgmma.fence");
    case.replacing("fence.proxy.async;", "").assert_fault(Race, "no fence.proxy.async");
    case.replacing(FENCE, &format!("setp.ge.u32 p0, tid, 96; @p0 ret; {FENCE}"))
        .assert_fault(Deadlock, "the warpgroup to commit");
    case.threads(96).assert_fault(Undefined, "a whole warpgroup");
}
