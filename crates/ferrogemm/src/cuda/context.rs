//! The [`Driver`] of a real GPU.

use std::ffi::{CStr, CString, c_int, c_uint};
use std::ptr;
use std::sync::OnceLock;
use std::time::Duration;

use super::api::call;
use super::driver::{Direction, Driver, Function, Launch, RawEvent, RawGraph, RawStream};
use super::green::GreenContext;
use super::sys;
use super::sys::{Api, Handle, LaunchAttribute, LaunchConfig};
use super::tensor_map::{Swizzle, TensorMap, TensorMapSpec};
use crate::jit::Artifact;
use crate::memo::Memo;
use crate::{DeviceSpec, Error, Result};

/// Scratch memory up to this size comes from a pool that keeps twice as much. The device's own pool gives
/// all back at each synchronisation, and mapping it again takes longer than most products.
const SMALL_SCRATCH_BYTES: usize = 32 << 20;

/// A device's primary context, retained until the process ends, as are the modules loaded in it.
pub(super) struct Context {
    api: &'static Api,
    device: c_int,
    handle: Handle,
    has_memory_pools: bool,
    small_pool: OnceLock<Handle>,
    buffer_pool: OnceLock<Handle>,
}

impl Context {
    pub fn device_count() -> Result<u32> {
        let mut count = 0;
        let api = Api::get()?;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(api, cuDeviceGetCount(&mut count))? };
        Ok(count as u32)
    }

    pub fn open(ordinal: u32) -> Result<(Self, DeviceSpec)> {
        let (api, count) = (Api::get()?, Self::device_count()?);
        if ordinal >= count {
            let expected = format!("less than {count}, the number of GPUs");
            return Err(Error::invalid("ordinal", expected, ordinal));
        }
        let (mut device, mut handle, mut pools) = (0, 0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe {
            call!(api, cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(api, cuDevicePrimaryCtxRetain(&mut handle, device))?;
            call!(api, cuDeviceGetAttribute(&mut pools, sys::DEVICE_HAS_MEMORY_POOLS, device))?;
        }
        Ok((
            Self {
                api,
                device,
                handle,
                has_memory_pools: pools != 0,
                small_pool: OnceLock::new(),
                buffer_pool: OnceLock::new(),
            },
            describe(api, device)?,
        ))
    }

    fn encode(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        const ELEMENT_STRIDES: &[u32; 5] = &[1; 5];
        let data_type = match spec.swizzle {
            Swizzle::PaddedFp4 => sys::PADDED_FP4_TYPE,
            _ => sys::tensor_map_type(spec.dtype),
        };
        let mut map = TensorMap::default();
        // SAFETY: the map is aligned, and the driver refuses a rank beyond the arrays' five axes.
        self.enter(|api| unsafe {
            call!(
                api,
                cuTensorMapEncodeTiled(
                    &mut map,
                    data_type,
                    spec.rank as c_uint,
                    spec.address as usize,
                    spec.sizes.as_ptr(),
                    spec.strides.as_ptr(),
                    spec.box_sizes.as_ptr(),
                    ELEMENT_STRIDES.as_ptr(),
                    sys::INTERLEAVE_NONE,
                    sys::swizzle_mode(spec.swizzle),
                    sys::l2_promotion(spec.l2_fill_bytes),
                    sys::FILL_WITH_ZEROS,
                )
            )
        })
        .map_err(|error| match error {
            Error::Driver { call, code, message } => {
                Error::Driver { call, code, message: format!("{message} in {spec:?}") }
            }
            other => other,
        })?;
        Ok(map)
    }

    /// Runs `work` with this context current, then puts the thread's own back.
    fn enter<T>(&self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        self.enter_unless(|| Ok(false), work)
    }

    /// Like [`Context::enter`], for work on a stream. A current green context stays so for a default
    /// stream, since it has its own, on which the caller's other work is.
    fn enter_for<T>(&self, stream: RawStream, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let is_default = stream.0 <= sys::STREAM_PER_THREAD;
        let stays = || Ok(is_default && GreenContext::is_current_on(self.api, self.device)?);
        self.enter_unless(stays, work)
    }

    /// `stays` is asked only if another context is current.
    fn enter_unless<T>(
        &self,
        stays: impl FnOnce() -> Result<bool>,
        work: impl FnOnce(&Api) -> Result<T>,
    ) -> Result<T> {
        let (api, mut current) = (self.api, 0);
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(api, cuCtxGetCurrent(&mut current))? };
        if current == self.handle || (current != 0 && stays()?) {
            return work(api);
        }
        // SAFETY: the context is retained.
        unsafe { call!(api, cuCtxPushCurrent_v2(self.handle))? };
        let result = work(api);
        // SAFETY: this undoes the push.
        let popped = unsafe { call!(api, cuCtxPopCurrent_v2(&mut current)) };
        result.and_then(|value| popped.map(|()| value))
    }

    /// Like [`Context::enter`], for work that no graph should record. It would otherwise
    /// invalidate any capture that is under way, even on another thread.
    fn enter_outside_capture<T>(&self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        self.enter(|api| {
            let mut mode = sys::CAPTURE_RELAXED;
            // SAFETY: the pointer is to a valid mode.
            unsafe { call!(api, cuThreadExchangeStreamCaptureMode(&mut mode))? };
            let result = work(api);
            // SAFETY: `mode` now holds the thread's previous mode.
            let restored = unsafe { call!(api, cuThreadExchangeStreamCaptureMode(&mut mode)) };
            result.and_then(|value| restored.map(|()| value))
        })
    }

    /// Made on first use, since programs with an allocator of their own never need it.
    fn pool(&self, slot: &OnceLock<Handle>, kept_bytes: usize) -> Result<Handle> {
        if let Some(&pool) = slot.get() {
            return Ok(pool);
        }
        let (mut pool, mut kept) = (0, kept_bytes as u64);
        // SAFETY: the pointers are to live values of the types that the calls expect.
        self.enter_outside_capture(|api| unsafe {
            call!(api, cuMemPoolCreate(&mut pool, &sys::PoolProperties::on(self.device)))?;
            call!(
                api,
                cuMemPoolSetAttribute(pool, sys::POOL_RELEASE_THRESHOLD, (&raw mut kept).cast())
            )
        })?;
        Ok(*slot.get_or_init(|| pool))
    }

    /// Allocates a buffer. If memory is short, buffers that were dropped may still be waiting for
    /// their streams, so it waits for them and tries again.
    fn allocate_with(
        &self,
        bytes: usize,
        allocate: impl Fn(&Api, &mut u64) -> Result<()>,
    ) -> Result<u64> {
        let mut address = 0;
        self.enter_outside_capture(|api| match allocate(api, &mut address) {
            Err(Error::Driver { code: sys::ERROR_OUT_OF_MEMORY, .. })
                if self.buffer_pool.get().is_some() =>
            {
                // SAFETY: it has no arguments.
                unsafe { call!(api, cuCtxSynchronize())? };
                allocate(api, &mut address)
            }
            outcome => outcome,
        })
        .map_err(|error| name_exhaustion(error, bytes))?;
        Ok(address)
    }

    /// Enqueues a transfer, unless it is empty, and waits for the stream, which must be live.
    unsafe fn transfer(
        &self,
        bytes: usize,
        stream: RawStream,
        enqueue: impl FnOnce(&Api) -> Result<()>,
    ) -> Result<()> {
        if bytes > 0 {
            self.enter_for(stream, enqueue)?;
        }
        // SAFETY: passed on from the caller.
        unsafe { self.synchronize(stream) }
    }
}

fn describe(api: &Api, device: c_int) -> Result<DeviceSpec> {
    let attribute = |attribute: c_uint| {
        let mut value = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(api, cuDeviceGetAttribute(&mut value, attribute, device)) }
            .map(|()| value as u32)
    };
    let mut name = [0_u8; 256];
    // SAFETY: the driver is told of one byte less than the array has.
    unsafe { call!(api, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))? };
    let bus_bytes = u64::from(attribute(sys::DEVICE_MEMORY_BUS_BITS)?) / 8;
    let transfers_per_ms = 2 * u64::from(attribute(sys::DEVICE_MEMORY_KHZ)?);
    Ok(DeviceSpec {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        capability: (
            attribute(sys::DEVICE_CAPABILITY_MAJOR)?,
            attribute(sys::DEVICE_CAPABILITY_MINOR)?,
        ),
        sm_count: attribute(sys::DEVICE_SM_COUNT)?,
        shared_bytes_per_block: attribute(sys::DEVICE_SHARED_BYTES_OPT_IN)?,
        l2_bytes: attribute(sys::DEVICE_L2_BYTES)?,
        memory_gb_per_s: (bus_bytes * transfers_per_ms / 1_000_000) as u32,
        forces_portable: false,
    })
}

/// The result points to `attributes`.
fn configure(launch: &Launch, stream: RawStream, attributes: &[LaunchAttribute]) -> LaunchConfig {
    LaunchConfig {
        grid: launch.grid,
        block: [launch.threads, 1, 1],
        shared_bytes: launch.shared_bytes,
        stream: stream.0,
        attributes: if attributes.is_empty() { ptr::null() } else { attributes.as_ptr() },
        attribute_count: attributes.len() as c_uint,
    }
}

fn name_exhaustion(error: Error, bytes: usize) -> Error {
    match error {
        Error::Driver { code: sys::ERROR_OUT_OF_MEMORY, .. } => Error::OutOfMemory { bytes },
        other => other,
    }
}

impl Driver for Context {
    fn allocate(&self, bytes: usize) -> Result<u64> {
        // SAFETY: the pointer is to a live integer.
        self.allocate_with(bytes, |api, address| unsafe {
            call!(api, cuMemAlloc_v2(address, bytes))
        })
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller gives the allocation up, and the wait outlasts its last user.
        self.enter(|api| unsafe {
            call!(api, cuCtxSynchronize())?;
            call!(api, cuMemFree_v2(address))
        })
    }

    fn has_memory_pools(&self) -> bool {
        self.has_memory_pools
    }

    unsafe fn allocate_async(&self, bytes: usize, stream: RawStream) -> Result<u64> {
        let mut address = 0;
        let small_pool = || self.pool(&self.small_pool, 2 * SMALL_SCRATCH_BYTES);
        let pool = (bytes <= SMALL_SCRATCH_BYTES).then(small_pool).transpose()?;
        // SAFETY: the pointer is to a live integer, and the caller vouches for the stream.
        self.enter_for(stream, |api| unsafe {
            match pool {
                Some(pool) => {
                    call!(api, cuMemAllocFromPoolAsync(&mut address, bytes, pool, stream.0))
                }
                None => call!(api, cuMemAllocAsync(&mut address, bytes, stream.0)),
            }
        })
        .map_err(|error| name_exhaustion(error, bytes))?;
        Ok(address)
    }

    unsafe fn allocate_lasting(&self, bytes: usize, stream: RawStream) -> Result<u64> {
        let pool = self.pool(&self.buffer_pool, 0)?;
        // SAFETY: the pointer is to a live integer, and the caller vouches for the stream.
        self.allocate_with(bytes, |api, address| unsafe {
            call!(api, cuMemAllocFromPoolAsync(address, bytes, pool, stream.0))
        })
    }

    fn allocate_page_locked(&self, bytes: usize) -> Result<u64> {
        let mut pointer = ptr::null_mut();
        // SAFETY: the pointer is to a live pointer.
        self.enter_outside_capture(|api| unsafe {
            call!(api, cuMemHostAlloc(&mut pointer, bytes, 0))
        })
        .map_err(|error| name_exhaustion(error, bytes))?;
        Ok(pointer as u64)
    }

    unsafe fn free_async(&self, address: u64, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.enter_for(stream, |api| unsafe { call!(api, cuMemFreeAsync(address, stream.0)) })
    }

    unsafe fn copy_to_device(&self, address: u64, bytes: &[u8], stream: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for the device side, and the slice outlives the wait.
        unsafe {
            self.transfer(bytes.len(), stream, |api| {
                call!(api, cuMemcpyHtoDAsync_v2(address, bytes.as_ptr(), bytes.len(), stream.0))
            })
        }
    }

    unsafe fn copy_to_host(&self, bytes: &mut [u8], address: u64, stream: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for the device side, and the slice outlives the wait.
        unsafe {
            self.transfer(bytes.len(), stream, |api| {
                call!(api, cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr(), address, bytes.len(), stream.0))
            })
        }
    }

    unsafe fn copy_async(
        &self,
        direction: Direction,
        from: u64,
        to: u64,
        bytes: usize,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.enter_for(stream, |api| unsafe {
            match direction {
                _ if bytes == 0 => Ok(()),
                Direction::ToDevice => {
                    call!(api, cuMemcpyHtoDAsync_v2(to, from as *const u8, bytes, stream.0))
                }
                Direction::ToHost => {
                    call!(api, cuMemcpyDtoHAsync_v2(to as *mut u8, from, bytes, stream.0))
                }
                Direction::OnDevice => call!(api, cuMemcpyDtoDAsync_v2(to, from, bytes, stream.0)),
            }
        })
    }

    unsafe fn fill_with_zeros(&self, address: u64, bytes: usize, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            self.transfer(bytes, stream, |api| {
                call!(api, cuMemsetD8Async(address, 0, bytes, stream.0))
            })
        }
    }

    fn create_stream(&self) -> Result<RawStream> {
        let mut stream = 0;
        // SAFETY: the pointer is to a live handle.
        self.enter(|api| unsafe {
            call!(api, cuStreamCreate(&mut stream, sys::STREAM_NON_BLOCKING))
        })?;
        Ok(RawStream(stream))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller. The driver lets pending work finish.
        self.enter(|api| unsafe { call!(api, cuStreamDestroy_v2(stream.0)) })
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.enter_for(stream, |api| unsafe { call!(api, cuStreamSynchronize(stream.0)) })
    }

    fn create_event(&self, is_timed: bool) -> Result<RawEvent> {
        let (mut event, flags) = (0, if is_timed { 0 } else { sys::EVENT_DISABLE_TIMING });
        // SAFETY: the pointer is to a live handle.
        self.enter(|api| unsafe { call!(api, cuEventCreate(&mut event, flags)) })?;
        Ok(RawEvent(event))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.enter(|api| unsafe { call!(api, cuEventDestroy_v2(event.0)) })
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.enter_for(stream, |api| unsafe { call!(api, cuEventRecord(event.0, stream.0)) })
    }

    unsafe fn wait_for_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.enter_for(stream, |api| unsafe { call!(api, cuStreamWaitEvent(stream.0, event.0, 0)) })
    }

    unsafe fn is_event_done(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: passed on from the caller.
        self.enter_outside_capture(|api| match unsafe { (api.cuEventQuery)(event.0) } {
            0 => Ok(true),
            sys::ERROR_NOT_READY => Ok(false),
            code => Err(api.error("cuEventQuery", code)),
        })
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.enter_outside_capture(|api| unsafe { call!(api, cuEventSynchronize(event.0)) })
    }

    unsafe fn time_between(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: the pointer is to a live number, and the caller vouches for the events.
        self.enter(|api| unsafe {
            call!(api, cuEventElapsedTime(&mut milliseconds, start.0, end.0))
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        // The other modes would forbid allocating the graph's scratch memory, and freeing buffers.
        // SAFETY: passed on from the caller.
        self.enter(|api| unsafe {
            call!(api, cuStreamBeginCapture_v2(stream.0, sys::CAPTURE_RELAXED))
        })
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let (mut recording, mut executable) = (0, 0);
        // SAFETY: the pointers are to live handles, and the result does not need the recording.
        self.enter(|api| unsafe {
            call!(api, cuStreamEndCapture(stream.0, &mut recording))?;
            let made = call!(api, cuGraphInstantiateWithFlags(&mut executable, recording, 0));
            made.and(call!(api, cuGraphDestroy(recording)))
        })?;
        Ok(RawGraph(executable))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.enter_for(stream, |api| unsafe { call!(api, cuGraphLaunch(graph.0, stream.0)) })
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.enter(|api| unsafe { call!(api, cuGraphExecDestroy(graph.0)) })
    }

    fn load(&self, artifact: &Artifact, shared_bytes: u32) -> Result<Function> {
        let name = CString::new(&*artifact.name).ok().filter(|_| !artifact.cubin.is_empty());
        let name = name.ok_or_else(|| Error::invalid("artifact", "a cubin", &artifact.name))?;
        let (mut module, mut function) = (0, 0);
        // SAFETY: the image is NVRTC's, which the driver copies, and the pointers are to live handles.
        self.enter_outside_capture(|api| unsafe {
            call!(api, cuModuleLoadData(&mut module, artifact.cubin.as_ptr()))?;
            call!(api, cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
            let attribute = sys::FUNCTION_MAX_DYNAMIC_SHARED_BYTES;
            call!(api, cuFuncSetAttribute(function, attribute, shared_bytes as c_int))
        })?;
        Ok(Function(function))
    }

    unsafe fn partition(&self, stream: RawStream) -> Result<Option<u32>> {
        // SAFETY: passed on from the caller.
        self.enter_for(stream, |api| match unsafe { GreenContext::of(api, stream) }? {
            Some(green) => green.sm_count(api),
            None => Ok(None),
        })
    }

    unsafe fn largest_cluster(
        &self,
        function: Function,
        launch: &Launch,
        stream: RawStream,
    ) -> Result<u32> {
        thread_local! {
            static ON_WHOLE_DEVICE: Memo<Function, u32> = Memo::default();
        }
        self.enter_for(stream, |api| {
            let ask = || {
                let (config, mut size) = (configure(launch, stream, &[]), 0);
                // SAFETY: the pointers are to live values, and the caller vouches for the stream.
                unsafe {
                    call!(api, cuOccupancyMaxPotentialClusterSize(&mut size, function.0, &config))?
                };
                Ok(size as u32)
            };
            // SAFETY: passed on from the caller.
            match unsafe { GreenContext::of(api, stream) }? {
                // Its handle may later stand for another, so nothing is kept under it.
                Some(_) => ask(),
                None => Memo::get_or_try(&ON_WHOLE_DEVICE, function, ask),
            }
        })
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        thread_local! {
            static ENCODED: Memo<(Handle, TensorMapSpec), TensorMap> = Memo::default();
        }
        Memo::get_or_try(&ENCODED, (self.handle, *spec), || self.encode(spec))
    }

    unsafe fn launch(
        &self,
        function: Function,
        launch: &Launch,
        stream: RawStream,
        parameters: &[u8],
    ) -> Result<()> {
        let both = [
            LaunchAttribute::new(sys::LAUNCH_CLUSTER_DIMENSION, &[launch.cluster, 1, 1]),
            LaunchAttribute::new(sys::LAUNCH_PROGRAMMATIC_SERIALIZATION, &[1]),
        ];
        let attributes = &both[usize::from(launch.cluster <= 1)..1 + usize::from(launch.dependent)];
        let config = configure(launch, stream, attributes);
        let mut arguments = [parameters.as_ptr().cast_mut().cast()];
        // SAFETY: the driver copies the parameter before returning; the caller vouches for the rest.
        self.enter_for(stream, |api| unsafe {
            let arguments = arguments.as_mut_ptr();
            call!(api, cuLaunchKernelEx(&config, function.0, arguments, ptr::null_mut()))
        })
    }
}
