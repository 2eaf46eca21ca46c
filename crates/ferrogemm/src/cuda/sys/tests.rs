//! Holds the hand-written declarations against cudarc's, which are generated from cuda.h.

use std::mem::offset_of;

use cudarc::driver::sys as cuda;

use super::*;

#[test]
fn constants_match() {
    use cuda::CUdevice_attribute::*;
    use cuda::CUfunction_attribute::*;
    use cuda::CUlaunchAttributeID::*;
    use cuda::CUstreamCaptureMode::*;
    use cuda::CUtensorMapDataType::*;
    use cuda::CUtensorMapL2promotion::*;
    use cuda::CUtensorMapSwizzle::*;

    macro_rules! same {
        ($($ours:expr => $theirs:expr;)*) => {
            $(assert_eq!(i64::from($ours), $theirs as i64, stringify!($ours));)*
        };
    }
    same! {
        ERROR_OUT_OF_MEMORY => cuda::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        ERROR_NO_DEVICE => cuda::CUresult::CUDA_ERROR_NO_DEVICE;
        ERROR_NOT_READY => cuda::CUresult::CUDA_ERROR_NOT_READY;
        EVENT_DISABLE_TIMING => cuda::CUevent_flags::CU_EVENT_DISABLE_TIMING;
        ALLOCATION_PINNED => cuda::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        LOCATION_DEVICE => cuda::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        POOL_RELEASE_THRESHOLD => cuda::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        DEVICE_HAS_MEMORY_POOLS => CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
        DEVICE_SM_COUNT => CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        DEVICE_MEMORY_KHZ => CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE;
        DEVICE_MEMORY_BUS_BITS => CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH;
        DEVICE_L2_BYTES => CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE;
        DEVICE_CAPABILITY_MAJOR => CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        DEVICE_CAPABILITY_MINOR => CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
        DEVICE_SHARED_BYTES_OPT_IN => CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
        FUNCTION_MAX_DYNAMIC_SHARED_BYTES => CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        LAUNCH_CLUSTER_DIMENSION => CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        LAUNCH_PROGRAMMATIC_SERIALIZATION => CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        STREAM_NON_BLOCKING => cuda::CUstream_flags::CU_STREAM_NON_BLOCKING;
        CAPTURE_RELAXED => CU_STREAM_CAPTURE_MODE_RELAXED;
        INTERLEAVE_NONE => cuda::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
        FILL_WITH_ZEROS => cuda::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
        RESOURCE_SM => cuda::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
        tensor_map_type(DType::E4M3) => CU_TENSOR_MAP_DATA_TYPE_UINT8;
        tensor_map_type(DType::U8) => CU_TENSOR_MAP_DATA_TYPE_UINT8;
        tensor_map_type(DType::I32) => CU_TENSOR_MAP_DATA_TYPE_INT32;
        tensor_map_type(DType::I64) => CU_TENSOR_MAP_DATA_TYPE_INT64;
        tensor_map_type(DType::F16) => CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
        tensor_map_type(DType::F32) => CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
        tensor_map_type(DType::BF16) => CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
        PADDED_FP4_TYPE => CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B;
        swizzle_mode(Swizzle::None) => CU_TENSOR_MAP_SWIZZLE_NONE;
        swizzle_mode(Swizzle::Bytes32) => CU_TENSOR_MAP_SWIZZLE_32B;
        swizzle_mode(Swizzle::Bytes64) => CU_TENSOR_MAP_SWIZZLE_64B;
        swizzle_mode(Swizzle::Bytes128) => CU_TENSOR_MAP_SWIZZLE_128B;
        l2_promotion(0) => CU_TENSOR_MAP_L2_PROMOTION_NONE;
        l2_promotion(64) => CU_TENSOR_MAP_L2_PROMOTION_L2_64B;
        l2_promotion(128) => CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
        l2_promotion(256) => CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
    }
}

#[test]
fn layouts_match() {
    macro_rules! same {
        ($ours:ty => $theirs:ty { $($field:ident => $twin:ident),* }) => {
            assert_eq!(size_of::<$ours>(), size_of::<$theirs>());
            assert!(align_of::<$ours>() >= align_of::<$theirs>());
            $(assert_eq!(offset_of!($ours, $field), offset_of!($theirs, $twin));)*
        };
    }
    same!(TensorMap => cuda::CUtensorMap {});
    same!(SmResource => cuda::CUdevResource { sm_count => __bindgen_anon_1 });
    same!(PoolProperties => cuda::CUmemPoolProps { allocation_type => allocType, location => location });
    same!(LaunchAttribute => cuda::CUlaunchAttribute { id => id, value => value });
    same!(LaunchConfig => cuda::CUlaunchConfig {
        grid => gridDimX,
        block => blockDimX,
        shared_bytes => sharedMemBytes,
        stream => hStream,
        attributes => attrs,
        attribute_count => numAttrs
    });
}

/// The sizes of a function's arguments, which for integers and pointers fix how it is called.
trait Signature {
    fn argument_sizes() -> Vec<usize>;
}

macro_rules! signatures {
    ($($first:ident $(, $rest:ident)*)?) => {
        impl<$($first $(, $rest)*)?> Signature for unsafe extern "C" fn($($first $(, $rest)*)?) -> c_int {
            fn argument_sizes() -> Vec<usize> {
                vec![$(size_of::<$first>() $(, size_of::<$rest>())*)?]
            }
        }
        impl<$($first $(, $rest)*)?> Signature for unsafe fn($($first $(, $rest)*)?) -> cuda::CUresult {
            fn argument_sizes() -> Vec<usize> {
                vec![$(size_of::<$first>() $(, size_of::<$rest>())*)?]
            }
        }
        $(signatures!($($rest),*);)?
    };
}

signatures!(A, B, C, D, E, F, G, H, I, J, K, L);

#[test]
fn functions_match() {
    fn agree<Table, Ours: Signature, Theirs: Signature>(_: fn(&Table) -> Ours, _: Theirs) -> bool {
        Ours::argument_sizes() == Theirs::argument_sizes()
    }
    macro_rules! same {
        ($table:ty: $($name:ident($($argument:ty),*);)*) => {
            $(let theirs = cuda::$name as unsafe fn($($argument),*) -> cuda::CUresult;
            assert!(agree(|api: &$table| api.$name, theirs), stringify!($name));)*
            assert_eq!([$(stringify!($name)),*].len(), size_of::<$table>() / size_of::<usize>());
        };
    }
    same! {
        GreenApi:
        cuStreamGetGreenCtx(_, _);
        cuGreenCtxGetDevResource(_, _, _);
    }
    same! {
        Api:
        cuInit(_);
        cuGetErrorString(_, _);
        cuDeviceGetCount(_);
        cuDeviceGet(_, _);
        cuDeviceGetName(_, _, _);
        cuDeviceGetAttribute(_, _, _);
        cuDevicePrimaryCtxRetain(_, _);
        cuCtxGetCurrent(_);
        cuCtxGetDevice(_);
        cuCtxPushCurrent_v2(_);
        cuCtxPopCurrent_v2(_);
        cuCtxSynchronize();
        cuMemAlloc_v2(_, _);
        cuMemFree_v2(_);
        cuMemAllocAsync(_, _, _);
        cuMemPoolCreate(_, _);
        cuMemPoolSetAttribute(_, _, _);
        cuMemAllocFromPoolAsync(_, _, _, _);
        cuMemFreeAsync(_, _);
        cuMemcpyHtoDAsync_v2(_, _, _, _);
        cuMemcpyDtoHAsync_v2(_, _, _, _);
        cuMemcpyDtoDAsync_v2(_, _, _, _);
        cuMemHostAlloc(_, _, _);
        cuMemsetD8Async(_, _, _, _);
        cuStreamCreate(_, _);
        cuStreamDestroy_v2(_);
        cuStreamSynchronize(_);
        cuStreamWaitEvent(_, _, _);
        cuModuleLoadData(_, _);
        cuModuleGetFunction(_, _, _);
        cuFuncSetAttribute(_, _, _);
        cuOccupancyMaxPotentialClusterSize(_, _, _);
        cuLaunchKernelEx(_, _, _, _);
        cuTensorMapEncodeTiled(_, _, _, _, _, _, _, _, _, _, _, _);
        cuThreadExchangeStreamCaptureMode(_);
        cuStreamBeginCapture_v2(_, _);
        cuStreamEndCapture(_, _);
        cuGraphInstantiateWithFlags(_, _, _);
        cuGraphLaunch(_, _);
        cuGraphDestroy(_);
        cuGraphExecDestroy(_);
        cuEventCreate(_, _);
        cuEventRecord(_, _);
        cuEventQuery(_);
        cuEventSynchronize(_);
        cuEventElapsedTime(_, _, _);
        cuEventDestroy_v2(_);
    }
}
