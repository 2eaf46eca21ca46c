//! Single instructions at their edge cases, against values worked out from the ISA.

use ferrogemm::{E4M3, bf16, f16};
use ferrogemm_sim::FaultKind;

use crate::harness::ptx;

/// Each snippet leaves its result in `r0`.
fn check(cases: &[(&str, u32)]) {
    for &(snippet, expected) in cases {
        let result = ptx(&format!("{snippet}; st.global.b32 [mine], r0;")).run(0);
        let found = result.unwrap_or_else(|fault| panic!("{fault}"))[0];
        assert_eq!(found, expected, "`{snippet}` gives {found:#x}, not {expected:#x}");
    }
}

#[test]
fn integers() {
    check(&[
        ("sub.s32 r0, 3, 5", -2i32 as u32),
        ("mul.hi.u32 r0, -1, -1", 0xffff_fffe),
        ("mul.hi.s32 r0, -1, -1", 0),
        ("mad.hi.s32 r0, -2, 0x40000000, 5", 4),
        ("mad.lo.s32 r0, -3, 4, 20", 8),
        ("mul.wide.s32 d0, -2, 3; mov.b64 {_, r0}, d0", u32::MAX),
        ("mul.wide.u32 d0, -2, 3; mov.b64 {_, r0}, d0", 2),
        ("mul.wide.s16 r0, 0xffff, 2", -2i32 as u32),
        ("mul.hi.u64 d0, -1, 5; cvt.u32.u64 r0, d0", 4),
        ("div.s32 r0, -7, 2", -3i32 as u32),
        ("div.u32 r0, -7, 2", 0x7fff_fffc),
        ("rem.s32 r0, -7, 2", u32::MAX),
        ("min.s32 r0, -1, 1", u32::MAX),
        ("min.u32 r0, -1, 1", 1),
        ("max.s16 h0, 0x8000, 1; cvt.u32.u16 r0, h0", 1),
        ("abs.s32 r0, -9", 9),
        ("neg.s32 r0, 1", u32::MAX),
        ("add.u16 h0, 0xffff, 2; cvt.u32.u16 r0, h0", 1),
        ("cvt.s32.s8 r0, 0x180", -128i32 as u32),
        ("cvt.sat.u8.s32 r0, 300", 255),
    ]);
}

#[test]
fn bits() {
    check(&[
        ("shl.b32 r0, 1, 32", 0),
        ("shr.s32 r0, -8, 100", u32::MAX),
        ("shr.u32 r0, -8, 29", 7),
        ("shf.l.wrap.b32 r0, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 r0, 1, 2, 40", 2),
        ("bfe.u32 r0, 0xabcd, 4, 8", 0xbc),
        ("bfe.s32 r0, 0xabcd, 4, 8", 0xffff_ffbc),
        ("bfe.s32 r0, 0x80000000, 28, 8", 0xffff_fff8),
        ("bfi.b32 r0, 0xff, 0x12340000, 12, 8", 0x123f_f000),
        ("prmt.b32 r0, 0x03020180, 0x07060504, 0x8740", 0xff07_0480),
        ("lop3.b32 r0, 0xf0, 0xcc, 0xaa, 0x6a", 0x6a),
        ("popc.b32 r0, 0xf0f", 8),
        ("clz.b32 r0, 0", 32),
        ("clz.b64 r0, 1", 63),
        ("brev.b32 r0, 6", 0x6000_0000),
        ("bfind.u32 r0, 0", u32::MAX),
        ("bfind.s32 r0, -5", 2),
        ("bfind.shiftamt.u32 r0, 4", 29),
        ("not.b32 r0, 1", 0xffff_fffe),
        ("mov.b16 h0, 1; mov.b16 h1, -2; mov.b32 r0, {h1, h0}", 0x0001_fffe),
    ]);
}

#[test]
fn comparisons() {
    let cases = [
        ("setp.lt.s32 p0, -1, 0", 1),
        ("setp.lt.u32 p0, -1, 0", 0),
        ("setp.ne.f32 p0, 0f7FFFFFFF, 1.0", 0),
        ("setp.neu.f32 p0, 0f7FFFFFFF, 1.0", 1),
        ("setp.eq.f32 p0, 0f80000000, 0f00000000", 1),
        ("setp.gt.ftz.f32 p0, 0f00000001, 0f00000000", 0),
        ("setp.eq.s32 p1|p0, 1, 2", 1),
        ("mov.pred p1, 0; setp.eq.or.s32 p0, 1, 2, !p1", 1),
        ("mov.pred p1, -1; setp.eq.xor.s32 p0, 1, 1, p1", 0),
        ("mov.pred p1, -1; not.pred p1, p1; setp.eq.and.s32 p0, 1, 1, p1", 0),
    ];
    for (snippet, expected) in cases {
        check(&[(&format!("{snippet}; selp.u32 r0, 1, 0, p0"), expected)]);
    }
}

#[test]
fn floats() {
    check(&[
        // (1 + 2^-12)^2 - (1 + 2^-11) is lost unless the product is exact.
        ("fma.rn.f32 r0, 0f3F800800, 0f3F800800, 0fBF801000", 0x3380_0000),
        ("add.rp.f32 r0, 1.0, 0f00800000", 0x3f80_0001),
        ("fma.rm.f32 r0, 0f80800000, 1.0, 1.0", 0x3f7f_ffff),
        ("mul.rz.f32 r0, 0f7F000000, 4.0", 0x7f7f_ffff),
        ("mul.f32 r0, 0f00800000, 0.5", 0x0040_0000),
        ("mul.ftz.f32 r0, 0f80800000, 0.5", 0x8000_0000),
        ("add.sat.f32 r0, 0.75, 0.75", 0x3f80_0000),
        ("sub.f32 r0, 0f7F800000, 0f7F800000", 0x7fff_ffff),
        ("max.f32 r0, 0fFFFFFFFF, -2.0", 0xc000_0000),
        ("max.NaN.f32 r0, 0fFFFFFFFF, -2.0", 0x7fff_ffff),
        ("max.NaN.xorsign.abs.f32 r0, 1.0, -2.0", 0xc000_0000),
        ("min.f32 r0, 0f00000000, 0f80000000", 0x8000_0000),
        ("copysign.f32 r0, -1.0, 2.0", 0xc000_0000),
        ("div.rn.f32 r0, 1.0, 3.0", 0x3eaa_aaab),
        ("div.approx.f32 r0, 0f7F000000, 0f7F000000", 0),
        ("rcp.approx.ftz.f32 r0, 4.0", 0x3e80_0000),
        ("ex2.approx.ftz.f32 r0, -130.0", 0),
        ("lg2.approx.f32 r0, 8.0", 0x4040_0000),
        ("rsqrt.approx.f32 r0, 4.0", 0x3f00_0000),
        ("tanh.approx.f32 r0, 0f7F800000", 0x3f80_0000),
        ("fma.rn.bf16x2 r0, 0x40003f80, 0x40404000, 0x3f80bf80", 0x40e0_3f80),
        ("add.f16x2 r0, 0x7bff3c00, 0x7bff3c00", 0x7c00_4000),
        ("abs.bf16x2 r0, 0xbf804000", 0x3f80_4000),
    ]);
}

#[test]
fn conversions() {
    check(&[
        ("cvt.rni.s32.f32 r0, 2.5", 2),
        ("cvt.rmi.s32.f32 r0, -2.5", -3i32 as u32),
        ("cvt.rzi.u32.f32 r0, -2.5", 0),
        ("cvt.rzi.s32.f32 r0, 0f7F800000", 0x7fff_ffff),
        ("cvt.rzi.s32.f32 r0, 0f7FFFFFFF", 0),
        ("cvt.rpi.f32.f32 r0, 1.25", 0x4000_0000),
        ("cvt.rn.f32.s32 r0, -16777219", 0xcb80_0002),
        ("cvt.rz.f32.u32 r0, -1", 0x4f7f_ffff),
        ("cvt.rn.f32.u64 r0, 0x8000008000000001", 0x5f00_0001),
        ("cvt.rna.tf32.f32 r0, 0f3F801000", 0x3f80_2000),
        ("cvt.rn.bf16x2.f32 r0, 2.0, 1.0", 0x4000_3f80),
        ("cvt.rn.relu.f16x2.f32 r0, -2.0, 1.0", 0x3c00),
        ("cvt.rn.satfinite.e4m3x2.f32 h0, 0fFF800000, 0f7FFFFFFF; cvt.u32.u16 r0, h0", 0xfe7f),
        ("cvt.rn.f16x2.e4m3x2 r0, 0x7e01", 0x5f00_1800),
    ]);
}

#[test]
fn low_precision_formats_round_like_the_host() {
    // Every exponent of interest, with mantissas on, below and above the ties of each format.
    let mantissas =
        [0, 1, 0xfff, 0x1000, 0x3000, 0x8000, 0x18000, 0x80000, 0x180000, 0x180001, 0x7fffff];
    let values: Vec<u32> = (98..146)
        .flat_map(|exponent| mantissas.map(|mantissa| exponent << 23 | mantissa))
        .collect();
    type Round = fn(f32) -> u16;
    let formats: [(&str, Round); 3] = [
        ("cvt.rn.f16.f32 h0, r0", |value| f16::from_f32(value).to_bits()),
        ("cvt.rn.bf16.f32 h0, r0", |value| bf16::from_f32(value).to_bits()),
        ("cvt.rn.satfinite.e4m3x2.f32 h0, 0.0, r0", |value| E4M3::from_f32(value).to_bits().into()),
    ];
    for (convert, round) in formats {
        let body = format!(
            "ld.global.b32 r0, [mine]; {convert}; cvt.u32.u16 r0, h0; st.global.b32 [mine], r0;"
        );
        let found = ptx(&body).threads(values.len() as u32).data(values.clone()).run(0).unwrap();
        let expected: Vec<u32> =
            values.iter().map(|&bits| round(f32::from_bits(bits)).into()).collect();
        assert_eq!(found, expected, "{convert}");
    }
}

#[test]
fn unknown_ptx_is_an_error_even_where_it_does_not_run() {
    ptx("ret; sad.u32 r0, r1, r2, r3;")
        .assert_fault(FaultKind::Unsupported, "unknown instruction `sad.u32`");
    ptx("ret; add.cc.u32 r0, r1, r2;")
        .assert_fault(FaultKind::Unsupported, "unknown modifier `.cc`");
    ptx("add.u32 r0, r1, r2, r3;").assert_fault(FaultKind::Unsupported, "too many operands");
    ptx("mov.u32 r0, %pm0;").assert_fault(FaultKind::Unsupported, "unknown name `%pm0`");
}
