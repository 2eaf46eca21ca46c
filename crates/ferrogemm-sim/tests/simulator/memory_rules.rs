//! Bounds, alignment, poison and atomics.

use ferrogemm_sim::FaultKind::{Misaligned, OutOfBounds};

use crate::harness::{POISON, SHARED_BYTES, ptx};

#[test]
fn accesses_stay_inside_their_memory() {
    ptx("st.global.b32 [mine+4], 0;")
        .assert_fault(OutOfBounds, "write of 4 bytes at offset 128 of an allocation of 128");
    ptx("ld.global.b32 r0, [mine+-4];")
        .assert_fault(OutOfBounds, "read of 4 bytes at offset -4 of");
    ptx("prefetch.global.L2 [mine+4];").assert_fault(OutOfBounds, "at offset 128 of");
    ptx("ld.b32 r0, [0];").assert_fault(OutOfBounds, "near no allocation");
    ptx(&format!("ld.shared.b32 r0, [sm+{SHARED_BYTES}];"))
        .assert_fault(OutOfBounds, "shared access");
    ptx("ld.shared.b32 r0, [0];").assert_fault(OutOfBounds, "shared access");
    ptx(".local .b32 stack[2]; st.local.b32 [stack+8], 0;")
        .assert_fault(OutOfBounds, "local access");
    ptx("ld.param.b32 r0, [parameters+136];").assert_fault(OutOfBounds, "past the parameters");
    let remote = "mapa.shared::cluster.u32 r0, sm, 1; ld.shared::cluster.b32 r0, [r0];";
    ptx(remote).assert_fault(OutOfBounds, "rank 1 in a cluster of 1");
}

#[test]
fn a_vector_needs_the_alignment_of_its_whole_size() {
    ptx("ld.global.v4.b32 {r0, r1, r2, r3}, [data+8];").assert_fault(Misaligned, "16-byte");
    ptx("st.shared.v2.b32 [sm+4], {r0, r1};").assert_fault(Misaligned, "8-byte");
}

#[test]
fn what_nothing_wrote_is_poison() {
    let body = ".local .b32 stack; ld.local.b32 r0, [stack]; ld.shared.b32 r1, [sm];
                st.global.v4.b32 [data], {r0, r1, r2, 5};";
    assert_eq!(ptx(body).data([0; 4]).result(), [POISON, POISON, POISON, 5]);
}

#[test]
fn narrow_loads_extend_by_their_type() {
    let body = "ld.global.s8 r0, [data]; ld.global.u8 r1, [data]; ld.global.s16 d0, [data];
                st.global.v2.b32 [data], {r0, r1}; st.global.b64 [data+8], d0;";
    assert_eq!(
        ptx(body).threads(1).data([0x9080, 0, 0, 0]).result(),
        [0xffff_ff80, 0x80, 0xffff_9080, u32::MAX]
    );
}

#[test]
fn atomics_serialise_every_thread() {
    let body = "atom.global.add.u32 r0, [data], 1; red.global.max.s32 [data+4], r0; red.global.add.f32 [data+8], 0.5;
                atom.global.cas.b32 r1, [data+12], 0, 1; setp.eq.u32 p0, r1, 0; @p0 red.global.add.u32 [data+16], 1;
                atom.global.inc.u32 r2, [data+20], 99;";
    let found = ptx(body).threads(64).blocks(2).data([0; 6]).result();
    assert_eq!(found, [128, 127, 64f32.to_bits(), 1, 1, 28]);
}
