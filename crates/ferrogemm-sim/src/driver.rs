//! The simulator as an implementation of the library's driver table.

use std::collections::{HashMap, HashSet};
use std::slice;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ferrogemm::internals::{
    self as table, Artifact, Direction, Driver, Function, RawEvent, RawGraph, RawStream, Swizzle,
    TensorMapSpec,
};
use ferrogemm::{DType, DeviceSpec, Error};

use crate::fault::{Fault, FaultKind, Result, ensure, fault};
use crate::kernel::Kernel;
use crate::machine::grid::Launch;
use crate::memory::GlobalMemory;
use crate::random::Random;
use crate::stream_order::{Progress, StreamOrder};
use crate::units::tensor_map::TensorMap;

/// Larger requests fail as they would on a full device, and leave the host's memory alone.
const LARGEST_ALLOCATION: usize = 4 << 30;

struct LoadedKernel {
    kernel: Arc<Kernel>,
    module_data: u64,
    allowed_shared_bytes: u32,
}

/// What a stream runs, or a graph holds.
#[derive(Clone)]
enum Step {
    Launch(Function, table::Launch, Vec<u8>),
    Copy { from: u64, to: u64, bytes: usize },
}

pub struct Device {
    spec: DeviceSpec,
    global: GlobalMemory,
    random: Random,
    kernels: Vec<LoadedKernel>,
    streams: HashSet<usize>,
    handles_created: usize,
    order: StreamOrder,
    events: HashMap<usize, (Progress, Instant)>,
    /// By the handle of the stream.
    captures: HashMap<usize, Vec<Step>>,
    graphs: HashMap<usize, Vec<Step>>,
    page_locked: Vec<Vec<u64>>,
    /// The multiprocessors and the largest cluster of a green context that has every stream.
    pub partition: Option<(u32, u32)>,
    pub last_fault: Option<Fault>,
    pub edit_ptx: Box<dyn Fn(&str) -> String + Send>,
    pub edit_tensor_map: Box<dyn Fn(&mut TensorMapSpec) + Send>,
}

pub struct SimulatedDriver(Mutex<Device>);

impl SimulatedDriver {
    pub fn new(spec: DeviceSpec, seed: u64) -> Self {
        Self(Mutex::new(Device {
            spec,
            global: GlobalMemory::default(),
            random: Random::new(seed),
            kernels: Vec::new(),
            streams: HashSet::from([RawStream::default().0]),
            handles_created: 0,
            order: StreamOrder::default(),
            events: HashMap::new(),
            captures: HashMap::new(),
            graphs: HashMap::new(),
            page_locked: Vec::new(),
            partition: None,
            last_fault: None,
            edit_ptx: Box::new(str::to_owned),
            edit_tensor_map: Box::new(|_| ()),
        }))
    }

    pub fn device(&self) -> MutexGuard<'_, Device> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does the work of the driver function `call` at once, on a stream that must exist.
    fn call<T>(
        &self,
        call: &'static str,
        stream: RawStream,
        work: impl FnOnce(&mut Device) -> Result<T>,
    ) -> ferrogemm::Result<T> {
        let mut device = self.device();
        let outcome = match device.streams.contains(&stream.0) {
            true => work(&mut device),
            false => Err(fault!(InvalidCall, "stream {} does not exist", stream.0)),
        };
        outcome.map_err(|fault| {
            let error =
                Error::Driver { call, code: result_code(fault.kind()), message: fault.to_string() };
            device.last_fault = Some(fault);
            error
        })
    }
}

/// The nearest `CUresult`.
fn result_code(kind: FaultKind) -> i32 {
    match kind {
        FaultKind::InvalidCall => 1,
        FaultKind::Unsupported => 218,
        FaultKind::OutOfBounds => 700,
        FaultKind::Deadlock => 702,
        FaultKind::Misaligned => 716,
        FaultKind::Race | FaultKind::Undefined | FaultKind::Trap => 719,
    }
}

/// Tests make many devices that load the same few kernels, so all share what was decoded.
fn decode_once(ptx: String, name: &str) -> Result<Arc<Kernel>> {
    type Decoded = HashMap<(String, String), Arc<Kernel>>;
    static DECODED: LazyLock<Mutex<Decoded>> = LazyLock::new(Mutex::default);
    let mut decoded = DECODED.lock().unwrap_or_else(PoisonError::into_inner);
    let key = (ptx, name.to_owned());
    if let Some(kernel) = decoded.get(&key) {
        return Ok(kernel.clone());
    }
    let kernel = Arc::new(Kernel::decode(&key.0, name)?);
    decoded.insert(key, kernel.clone());
    Ok(kernel)
}

impl Device {
    pub fn allocations(&self) -> usize {
        self.global.count()
    }

    fn new_handle(&mut self) -> usize {
        self.handles_created += 1;
        self.handles_created
    }

    fn event(&self, event: RawEvent) -> Result<(Progress, Instant)> {
        let found = self.events.get(&event.0).cloned();
        found.ok_or_else(|| fault!(InvalidCall, "{event:?} does not exist"))
    }

    /// A step on the stream that no graph can hold.
    fn transfer(&mut self, address: u64, stream: RawStream) -> Result<()> {
        ensure!(!self.captures.contains_key(&stream.0), InvalidCall, "{stream:?} is capturing");
        self.order.step(stream.0, self.global.start_of(address));
        Ok(())
    }

    fn synchronize(&mut self, stream: RawStream) {
        self.order.host_waits(&self.order.end_of(stream.0));
    }

    fn enqueue(&mut self, step: Step, stream: RawStream) -> Result<()> {
        if let Some(capture) = self.captures.get_mut(&stream.0) {
            capture.push(step);
            return Ok(());
        }
        let start_of = |address| self.global.start_of(address);
        match step {
            Step::Launch(function, launch, parameters) => {
                // A kernel uses whatever its parameters point into.
                let words = parameters.as_chunks().0.iter().copied().map(u64::from_le_bytes);
                self.order.step(stream.0, words.filter_map(start_of));
                self.launch(function, &launch, &parameters)
            }
            Step::Copy { from, to, bytes } => {
                self.order.step(stream.0, [from, to].into_iter().filter_map(start_of));
                let values = self.global.bytes(from, bytes)?.to_vec();
                self.global.bytes_mut(to, bytes).map(|target| target.copy_from_slice(&values))
            }
        }
    }

    fn load(&mut self, artifact: &Artifact, allowed_shared_bytes: u32) -> Result<Function> {
        let kernel = decode_once((self.edit_ptx)(&artifact.ptx), &artifact.name)?;
        kernel.check_target(self.spec.capability)?;
        let shared = kernel.static_shared_bytes() + allowed_shared_bytes as usize;
        let limit = self.spec.shared_bytes_per_block as usize;
        ensure!(
            shared <= limit,
            InvalidCall,
            "{shared} bytes of shared memory exceed the device's {limit}"
        );
        let module_data = self.global.allocate(kernel.module_data.len());
        self.global
            .bytes_mut(module_data, kernel.module_data.len())?
            .copy_from_slice(&kernel.module_data);
        self.kernels.push(LoadedKernel { kernel, module_data, allowed_shared_bytes });
        Ok(Function(self.kernels.len() - 1))
    }

    fn encode_tensor_map(&self, mut spec: TensorMapSpec) -> Result<table::TensorMap> {
        (self.edit_tensor_map)(&mut spec);
        ensure!(self.spec.capability >= (9, 0), InvalidCall, "tensor maps need capability 9.0");
        let fill = spec.l2_fill_bytes;
        ensure!([0, 64, 128, 256].contains(&fill), InvalidCall, "an L2 fill of {fill} bytes");
        let map = TensorMap {
            data_type: match (spec.dtype, spec.dtype.size()) {
                _ if spec.swizzle == Swizzle::PaddedFp4 => TensorMap::PADDED_FP4,
                (DType::F16, _) => 6,
                (DType::F32, _) => 7,
                (DType::BF16, _) => 9,
                (_, 1) => 0,
                (_, 2) => 1,
                (_, 4) => 3,
                _ => 5,
            },
            rank: spec.rank as u64,
            address: spec.address,
            sizes: spec.sizes,
            strides: spec.strides,
            box_sizes: spec.box_sizes.map(u64::from),
            swizzle: match spec.swizzle {
                Swizzle::None => 0,
                Swizzle::Bytes32 => 1,
                Swizzle::Bytes64 => 2,
                Swizzle::Bytes128 | Swizzle::PaddedFp4 => 3,
            },
            flags: 0,
        };
        let is_known = map.data_type != TensorMap::PADDED_FP4 || self.spec.capability >= (10, 0);
        ensure!(is_known, InvalidCall, "tensor maps of FP4 need capability 10.0");
        map.validate()?;
        let map = if self.spec.capability >= (10, 0) { map.marked_large() } else { map };
        Ok(table::TensorMap(map.encode()))
    }

    fn launch(
        &mut self,
        function: Function,
        shape: &table::Launch,
        parameters: &[u8],
    ) -> Result<()> {
        let loaded = self
            .kernels
            .get(function.0)
            .ok_or_else(|| fault!(InvalidCall, "{function:?} is not loaded"))?;
        let (asked, allowed) = (shape.shared_bytes, loaded.allowed_shared_bytes);
        ensure!(
            asked <= allowed,
            InvalidCall,
            "{asked} bytes of shared memory for a kernel allowed {allowed}"
        );
        let needs_hopper = shape.cluster > 1 || shape.dependent;
        ensure!(
            !needs_hopper || self.spec.capability >= (9, 0),
            InvalidCall,
            "clusters and dependent launches need capability 9.0"
        );
        let (sms, largest) = self.partition.unwrap_or((self.spec.sm_count, u32::MAX));
        ensure!(
            shape.cluster <= largest,
            InvalidCall,
            "a cluster of {} in a partition that allows {largest}",
            shape.cluster
        );
        let launch = Launch {
            kernel: &loaded.kernel,
            module_data: loaded.module_data,
            grid: shape.grid,
            cluster: [shape.cluster, 1, 1],
            block: [shape.threads, 1, 1],
            dynamic_shared_bytes: asked as usize,
            parameters,
            overlaps_prior_grid: shape.dependent,
        };
        launch
            .validate()
            .and_then(|()| launch.run(sms as usize, &mut self.global, &mut self.random))
            .map_err(|fault| fault.with_note(format_args!("in kernel {}", loaded.kernel.name)))
    }
}

impl Driver for SimulatedDriver {
    fn allocate(&self, bytes: usize) -> ferrogemm::Result<u64> {
        // SAFETY: the default stream is always live.
        unsafe { self.allocate_async(bytes, RawStream::default()) }
    }

    unsafe fn free(&self, address: u64) -> ferrogemm::Result<()> {
        self.call("cuMemFree", RawStream::default(), |device| {
            device.order.free(address, None)?;
            device.global.free(address)
        })
    }

    unsafe fn allocate_async(&self, bytes: usize, stream: RawStream) -> ferrogemm::Result<u64> {
        if bytes > LARGEST_ALLOCATION {
            return Err(Error::OutOfMemory { bytes });
        }
        self.call("cuMemAlloc", stream, |device| Ok(device.global.allocate(bytes)))
    }

    unsafe fn free_async(&self, address: u64, stream: RawStream) -> ferrogemm::Result<()> {
        self.call("cuMemFreeAsync", stream, |device| {
            device.order.free(address, Some(stream.0))?;
            device.global.free(address)
        })
    }

    fn allocate_page_locked(&self, bytes: usize) -> ferrogemm::Result<u64> {
        let mut words = vec![0; bytes.div_ceil(size_of::<u64>())];
        let address = words.as_mut_ptr() as u64;
        self.device().page_locked.push(words);
        Ok(address)
    }

    unsafe fn copy_async(
        &self,
        direction: Direction,
        from: u64,
        to: u64,
        bytes: usize,
        stream: RawStream,
    ) -> ferrogemm::Result<()> {
        self.call("cuMemcpyAsync", stream, |device| {
            match direction {
                Direction::OnDevice => device.enqueue(Step::Copy { from, to, bytes }, stream)?,
                Direction::ToDevice => {
                    device.transfer(to, stream)?;
                    // SAFETY: the caller vouches for the host's side.
                    let source = unsafe { slice::from_raw_parts(from as *const u8, bytes) };
                    device.global.bytes_mut(to, bytes)?.copy_from_slice(source);
                }
                Direction::ToHost => {
                    device.transfer(from, stream)?;
                    // SAFETY: the caller vouches for the host's side.
                    let target = unsafe { slice::from_raw_parts_mut(to as *mut u8, bytes) };
                    target.copy_from_slice(device.global.bytes(from, bytes)?);
                }
            }
            Ok(())
        })
    }

    unsafe fn copy_to_device(
        &self,
        address: u64,
        bytes: &[u8],
        stream: RawStream,
    ) -> ferrogemm::Result<()> {
        self.call("cuMemcpyHtoDAsync", stream, |device| {
            device.transfer(address, stream)?;
            device.synchronize(stream);
            device
                .global
                .bytes_mut(address, bytes.len())
                .map(|target| target.copy_from_slice(bytes))
        })
    }

    unsafe fn copy_to_host(
        &self,
        bytes: &mut [u8],
        address: u64,
        stream: RawStream,
    ) -> ferrogemm::Result<()> {
        self.call("cuMemcpyDtoHAsync", stream, |device| {
            device.transfer(address, stream)?;
            device.synchronize(stream);
            device.global.bytes(address, bytes.len()).map(|source| bytes.copy_from_slice(source))
        })
    }

    fn create_stream(&self) -> ferrogemm::Result<RawStream> {
        let device = &mut *self.device();
        let stream = device.new_handle();
        device.streams.insert(stream);
        Ok(RawStream(stream))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> ferrogemm::Result<()> {
        self.call("cuStreamDestroy", stream, |device| {
            ensure!(
                stream != RawStream::default(),
                InvalidCall,
                "the default stream cannot be destroyed"
            );
            device.streams.remove(&stream.0);
            Ok(())
        })
    }

    unsafe fn synchronize(&self, stream: RawStream) -> ferrogemm::Result<()> {
        self.call("cuStreamSynchronize", stream, |device| {
            device.synchronize(stream);
            Ok(())
        })
    }

    fn create_event(&self, _: bool) -> ferrogemm::Result<RawEvent> {
        let device = &mut *self.device();
        let event = device.new_handle();
        device.events.insert(event, (Progress::default(), Instant::now()));
        Ok(RawEvent(event))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> ferrogemm::Result<()> {
        self.call("cuEventDestroy", RawStream::default(), |device| {
            device.event(event).map(|_| drop(device.events.remove(&event.0)))
        })
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> ferrogemm::Result<()> {
        self.call("cuEventRecord", stream, |device| {
            device.event(event)?;
            device.events.insert(event.0, (device.order.end_of(stream.0), Instant::now()));
            Ok(())
        })
    }

    unsafe fn wait_for_event(&self, stream: RawStream, event: RawEvent) -> ferrogemm::Result<()> {
        self.call("cuStreamWaitEvent", stream, |device| {
            device.event(event).map(|(point, _)| device.order.stream_waits(stream.0, &point))
        })
    }

    /// The device is as slow as it may be: work is done only when the host has waited for it.
    unsafe fn is_event_done(&self, event: RawEvent) -> ferrogemm::Result<bool> {
        self.call("cuEventQuery", RawStream::default(), |device| {
            Ok(device.order.host_has_seen(&device.event(event)?.0))
        })
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> ferrogemm::Result<()> {
        self.call("cuEventSynchronize", RawStream::default(), |device| {
            device.event(event).map(|(point, _)| device.order.host_waits(&point))
        })
    }

    unsafe fn time_between(&self, start: RawEvent, end: RawEvent) -> ferrogemm::Result<Duration> {
        self.call("cuEventElapsedTime", RawStream::default(), |device| {
            Ok(device.event(end)?.1.duration_since(device.event(start)?.1))
        })
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> ferrogemm::Result<()> {
        self.call("cuStreamBeginCapture", stream, |device| {
            let is_new = device.captures.insert(stream.0, Vec::new()).is_none();
            ensure!(is_new && stream.0 != 0, InvalidCall, "{stream:?} cannot begin a capture");
            Ok(())
        })
    }

    unsafe fn end_capture(&self, stream: RawStream) -> ferrogemm::Result<RawGraph> {
        self.call("cuStreamEndCapture", stream, |device| {
            let steps = device.captures.remove(&stream.0);
            let steps = steps.ok_or_else(|| fault!(InvalidCall, "{stream:?} is not capturing"))?;
            let graph = device.new_handle();
            device.graphs.insert(graph, steps);
            Ok(RawGraph(graph))
        })
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> ferrogemm::Result<()> {
        self.call("cuGraphLaunch", stream, |device| {
            let steps = device.graphs.get(&graph.0).cloned();
            let steps = steps.ok_or_else(|| fault!(InvalidCall, "{graph:?} does not exist"))?;
            steps.into_iter().try_for_each(|step| device.enqueue(step, stream))
        })
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> ferrogemm::Result<()> {
        self.call("cuGraphExecDestroy", RawStream::default(), |device| {
            let steps = device.graphs.remove(&graph.0);
            steps.map(drop).ok_or_else(|| fault!(InvalidCall, "{graph:?} does not exist"))
        })
    }

    fn load(&self, artifact: &Artifact, shared_bytes: u32) -> ferrogemm::Result<Function> {
        self.call("cuModuleLoadData", RawStream::default(), |device| {
            device.load(artifact, shared_bytes)
        })
    }

    unsafe fn partition(&self, stream: RawStream) -> ferrogemm::Result<Option<u32>> {
        self.call("cuStreamGetGreenCtx", stream, |device| Ok(device.partition.map(|(sms, _)| sms)))
    }

    unsafe fn largest_cluster(
        &self,
        _: Function,
        launch: &table::Launch,
        stream: RawStream,
    ) -> ferrogemm::Result<u32> {
        self.call("cuOccupancyMaxPotentialClusterSize", stream, |device| {
            Ok(device.partition.map_or(launch.cluster, |(_, largest)| largest))
        })
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> ferrogemm::Result<table::TensorMap> {
        self.call("cuTensorMapEncodeTiled", RawStream::default(), |device| {
            device.encode_tensor_map(*spec)
        })
    }

    unsafe fn launch(
        &self,
        function: Function,
        launch: &table::Launch,
        stream: RawStream,
        parameters: &[u8],
    ) -> ferrogemm::Result<()> {
        let step = Step::Launch(function, *launch, parameters.to_vec());
        self.call("cuLaunchKernelEx", stream, |device| device.enqueue(step, stream))
    }
}
