//! The part of cuda.h that the library uses. It is the same from CUDA 12.3 to 13, unless noted.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::tensor_map::{Swizzle, TensorMap};
use crate::DType;
use crate::dylib::symbol_table;

/// A context, module, function, stream, event or graph.
pub type Handle = usize;

pub const ERROR_OUT_OF_MEMORY: c_int = 2;
pub const ERROR_NO_DEVICE: c_int = 100;
pub const ERROR_NOT_READY: c_int = 600;

pub const DEVICE_SM_COUNT: c_uint = 16;
pub const DEVICE_MEMORY_KHZ: c_uint = 36;
pub const DEVICE_MEMORY_BUS_BITS: c_uint = 37;
pub const DEVICE_L2_BYTES: c_uint = 38;
pub const DEVICE_CAPABILITY_MAJOR: c_uint = 75;
pub const DEVICE_CAPABILITY_MINOR: c_uint = 76;
pub const DEVICE_SHARED_BYTES_OPT_IN: c_uint = 97;
pub const DEVICE_HAS_MEMORY_POOLS: c_uint = 115;

pub const FUNCTION_MAX_DYNAMIC_SHARED_BYTES: c_uint = 8;
pub const LAUNCH_CLUSTER_DIMENSION: c_uint = 4;
pub const LAUNCH_PROGRAMMATIC_SERIALIZATION: c_uint = 6;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const CAPTURE_RELAXED: c_uint = 2;
const ALLOCATION_PINNED: c_uint = 1;
const LOCATION_DEVICE: c_int = 1;
pub const POOL_RELEASE_THRESHOLD: c_uint = 4;
pub const INTERLEAVE_NONE: c_uint = 0;
pub const FILL_WITH_ZEROS: c_uint = 0;
pub const RESOURCE_SM: c_uint = 1;
/// Stream handles up to this one stand for a default stream of whichever context is current.
pub const STREAM_PER_THREAD: Handle = 2;

/// The data type of [`Swizzle::PaddedFp4`].
pub const PADDED_FP4_TYPE: c_uint = 14;

pub fn tensor_map_type(dtype: DType) -> c_uint {
    match dtype {
        DType::E4M3 | DType::E5M2 | DType::E8M0 | DType::U8 | DType::E2M1x2 | DType::I4x2 => 0,
        DType::I32 => 3,
        DType::I64 => 5,
        DType::F16 => 6,
        DType::F32 => 7,
        DType::BF16 => 9,
    }
}

pub fn swizzle_mode(swizzle: Swizzle) -> c_uint {
    match swizzle {
        Swizzle::None => 0,
        Swizzle::Bytes32 => 1,
        Swizzle::Bytes64 => 2,
        Swizzle::Bytes128 | Swizzle::PaddedFp4 => 3,
    }
}

pub fn l2_promotion(fill_bytes: u32) -> c_uint {
    match fill_bytes {
        0..64 => 0,
        64..128 => 1,
        128..256 => 2,
        256.. => 3,
    }
}

/// `CUlaunchAttribute`, whose value is a union that starts with the words given here.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: c_uint,
    padding: c_uint,
    pub value: [c_uint; 16],
}

impl LaunchAttribute {
    pub fn new(id: c_uint, words: &[c_uint]) -> Self {
        let mut value = [0; 16];
        value[..words.len()].copy_from_slice(words);
        Self { id, padding: 0, value }
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// `CUdevResource`, for multiprocessors.
#[derive(Default)]
#[repr(C, align(8))]
pub struct SmResource {
    head: [c_uint; 24],
    pub sm_count: c_uint,
    tail: [c_uint; 11],
}

/// `CUmemPoolProps`.
#[derive(Default)]
#[repr(C)]
pub struct PoolProperties {
    allocation_type: c_uint,
    handle_types: c_uint,
    location: [c_int; 2],
    rest: [u64; 9],
}

impl PoolProperties {
    pub fn on(device: c_int) -> Self {
        Self {
            allocation_type: ALLOCATION_PINNED,
            location: [LOCATION_DEVICE, device],
            ..Self::default()
        }
    }
}

symbol_table! {
    /// What CUDA 12.4 added for green contexts.
    pub struct GreenApi {
        fn cuStreamGetGreenCtx(stream: Handle, context: *mut Handle);
        fn cuGreenCtxGetDevResource(context: Handle, resource: *mut SmResource, kind: c_uint);
    }
}

symbol_table! {
    /// The driver's functions, under the versioned names that cuda.h's macros stand for.
    pub struct Api {
        fn cuInit(flags: c_uint);
        fn cuGetErrorString(code: c_int, text: *mut *const c_char);
        fn cuDeviceGetCount(count: *mut c_int);
        fn cuDeviceGet(device: *mut c_int, ordinal: c_int);
        fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: c_int);
        fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int);
        fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
        fn cuCtxGetCurrent(context: *mut Handle);
        fn cuCtxGetDevice(device: *mut c_int);
        fn cuCtxPushCurrent_v2(context: Handle);
        fn cuCtxPopCurrent_v2(context: *mut Handle);
        fn cuCtxSynchronize();
        fn cuMemAlloc_v2(address: *mut u64, bytes: usize);
        fn cuMemFree_v2(address: u64);
        fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: Handle);
        fn cuMemPoolCreate(pool: *mut Handle, properties: *const PoolProperties);
        fn cuMemPoolSetAttribute(pool: Handle, attribute: c_uint, value: *mut c_void);
        fn cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: Handle, stream: Handle);
        fn cuMemFreeAsync(address: u64, stream: Handle);
        fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle);
        fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle);
        fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle);
        fn cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, flags: c_uint);
        fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: Handle);
        fn cuStreamCreate(stream: *mut Handle, flags: c_uint);
        fn cuStreamDestroy_v2(stream: Handle);
        fn cuStreamSynchronize(stream: Handle);
        fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
        fn cuModuleLoadData(module: *mut Handle, image: *const u8);
        fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
        fn cuFuncSetAttribute(function: Handle, attribute: c_uint, value: c_int);
        fn cuOccupancyMaxPotentialClusterSize(
            size: *mut c_int,
            function: Handle,
            config: *const LaunchConfig,
        );
        fn cuLaunchKernelEx(
            config: *const LaunchConfig,
            function: Handle,
            parameters: *mut *mut c_void,
            extra: *mut *mut c_void,
        );
        fn cuTensorMapEncodeTiled(
            map: *mut TensorMap,
            dtype: c_uint,
            rank: c_uint,
            address: usize,
            sizes: *const u64,
            strides: *const u64,
            box_sizes: *const u32,
            element_strides: *const u32,
            interleave: c_uint,
            swizzle: c_uint,
            l2_promotion: c_uint,
            fill: c_uint,
        );
        fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
        fn cuStreamBeginCapture_v2(stream: Handle, mode: c_uint);
        fn cuStreamEndCapture(stream: Handle, graph: *mut Handle);
        fn cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
        fn cuGraphLaunch(executable: Handle, stream: Handle);
        fn cuGraphDestroy(graph: Handle);
        fn cuGraphExecDestroy(executable: Handle);
        fn cuEventCreate(event: *mut Handle, flags: c_uint);
        fn cuEventRecord(event: Handle, stream: Handle);
        fn cuEventQuery(event: Handle);
        fn cuEventSynchronize(event: Handle);
        fn cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);
        fn cuEventDestroy_v2(event: Handle);
    }
}

#[cfg(test)]
mod tests;
