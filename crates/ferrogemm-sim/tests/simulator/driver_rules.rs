//! What the driver refuses.

use ferrogemm::internals::{RawStream, Swizzle, TensorMapSpec};
use ferrogemm_sim::FaultKind::InvalidCall;

use crate::harness::{SHARED_BYTES, ptx, simulator, word_map};

#[test]
fn tensor_maps_follow_the_documented_rules() {
    type Edit = fn(&mut TensorMapSpec);
    let cases: [(Edit, &str); 9] = [
        (|map| map.address = 8, "address"),
        (|map| map.rank = 6, "rank 6"),
        (|map| map.sizes[1] = 0, "size 0"),
        (|map| map.strides[0] = 24, "stride 24"),
        (|map| map.strides[0] = 1 << 40, "below 2^40"),
        (|map| map.box_sizes[1] = 257, "box size 257"),
        (|map| map.box_sizes[0] = 6, "row of 24 bytes"),
        (|map| map.swizzle = Swizzle::Bytes32, "exceeds the 32-byte swizzle"),
        (|map| map.l2_fill_bytes = 32, "L2 fill"),
    ];
    for (edit, words) in cases {
        let mut map = word_map(16, 2, [16, 2], Swizzle::None);
        edit(&mut map);
        ptx("").map(map).assert_fault(InvalidCall, words);
    }
}

#[test]
fn launches_follow_the_documented_rules() {
    ptx("").blocks(0).assert_fault(InvalidCall, "a grid of");
    ptx("").threads(1025).assert_fault(InvalidCall, "a block of");
    ptx("").cluster(9).assert_fault(InvalidCall, "1 to 8 blocks");
    ptx("").cluster(2).blocks(3).assert_fault(InvalidCall, "does not divide");
    ptx("")
        .replacing("[136]) {", "[136]) .maxntid 16, 1, 1 {")
        .assert_fault(InvalidCall, "at most 16 threads");
    ptx("").replacing("[136]", "[144]").assert_fault(InvalidCall, "a kernel that takes 144");
    ptx("").replacing("sm_90a", "sm_120a").assert_fault(InvalidCall, "on capability 9.0");
    ptx(".shared .b8 large[200000];").assert_fault(InvalidCall, "exceed the device's");
    let mut case = ptx("");
    case.launch.shared_bytes = SHARED_BYTES + 1;
    case.assert_fault(InvalidCall, "for a kernel allowed");
}

#[test]
fn memory_starts_as_poison_and_ends_when_freed() {
    let gpu = simulator(0).gpu();
    let (driver, stream) = (gpu.driver(), RawStream::default());
    let (address, mut bytes) = (driver.allocate(3).unwrap(), [0; 3]);
    // SAFETY: the simulator checks every access.
    unsafe {
        driver.copy_to_host(&mut bytes, address, stream).unwrap();
        assert_eq!(bytes, [0xff; 3]);
        driver.free(address).unwrap();
        assert!(driver.copy_to_host(&mut bytes, address, stream).is_err());
        assert!(driver.free(address).is_err());
    }
}

#[test]
fn a_destroyed_stream_is_refused() {
    let gpu = simulator(0).gpu();
    let stream = gpu.driver().create_stream().unwrap();
    // SAFETY: the simulator checks its streams.
    unsafe {
        gpu.driver().synchronize(stream).unwrap();
        gpu.driver().destroy_stream(stream).unwrap();
        assert!(gpu.driver().synchronize(stream).is_err());
    }
}
