//! The simulator as an implementation of the library's driver table.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use ferrogemm::internals::{
    self as table, Artifact, Driver, Function, RawStream, Swizzle, TensorMapSpec,
};
use ferrogemm::{DType, DeviceSpec, Error};

use crate::fault::{Fault, FaultKind, Result, ensure, fault};
use crate::kernel::Kernel;
use crate::machine::grid::Launch;
use crate::memory::GlobalMemory;
use crate::random::Random;
use crate::units::tensor_map::TensorMap;

/// Larger requests fail as they would on a full device, and leave the host's memory alone.
const LARGEST_ALLOCATION: usize = 4 << 30;

struct LoadedKernel {
    kernel: Arc<Kernel>,
    module_data: u64,
    allowed_shared_bytes: u32,
}

pub struct Device {
    spec: DeviceSpec,
    global: GlobalMemory,
    random: Random,
    kernels: Vec<LoadedKernel>,
    streams: HashSet<usize>,
    streams_created: usize,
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
            streams_created: 0,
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
        self.call("cuMemFree", RawStream::default(), |device| device.global.free(address))
    }

    unsafe fn allocate_async(&self, bytes: usize, stream: RawStream) -> ferrogemm::Result<u64> {
        if bytes > LARGEST_ALLOCATION {
            return Err(Error::OutOfMemory { bytes });
        }
        self.call("cuMemAlloc", stream, |device| Ok(device.global.allocate(bytes)))
    }

    unsafe fn free_async(&self, address: u64, stream: RawStream) -> ferrogemm::Result<()> {
        self.call("cuMemFreeAsync", stream, |device| device.global.free(address))
    }

    unsafe fn copy_to_device(
        &self,
        address: u64,
        bytes: &[u8],
        stream: RawStream,
    ) -> ferrogemm::Result<()> {
        self.call("cuMemcpyHtoDAsync", stream, |device| {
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
            device.global.bytes(address, bytes.len()).map(|source| bytes.copy_from_slice(source))
        })
    }

    fn create_stream(&self) -> ferrogemm::Result<RawStream> {
        let device = &mut *self.device();
        device.streams_created += 1;
        device.streams.insert(device.streams_created);
        Ok(RawStream(device.streams_created))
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
        self.call("cuStreamSynchronize", stream, |_| Ok(()))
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
        self.call("cuLaunchKernelEx", stream, |device| device.launch(function, launch, parameters))
    }
}
