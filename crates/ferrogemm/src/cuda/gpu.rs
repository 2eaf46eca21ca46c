//! A device, with the kernels that are loaded on it.

use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::{env, fmt};

use super::context::Context;
use super::driver::{Driver, Function, RawStream};
use super::functions::Functions;
use super::notice;
use super::queue::Queue;
use super::recorder::Recorder;
use super::staging::StagingPool;
use super::tensor_map::{TensorMap, TensorMapSpec};
use crate::jit::{BuildOptions, KernelSpec, compile};
use crate::{Device, DeviceSpec, Result, Stream};

/// A handle on one CUDA device. Clones share the device's loaded kernels.
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    ordinal: u32,
    spec: DeviceSpec,
    /// The capability that kernels are compiled for. The spec's is lower if the environment says so.
    target: (u32, u32),
    driver: Arc<dyn Driver>,
    options: BuildOptions,
    functions: Functions,
    staging: StagingPool,
    /// Whether `driver` is CUDA's.
    is_real: bool,
    /// The same as `driver`, if kernels are only to be listed.
    recorder: Option<Arc<Recorder>>,
}

static OPEN_GPUS: RwLock<Vec<Gpu>> = RwLock::new(Vec::new());

impl Gpu {
    /// The number of GPUs that CUDA offers. Zero without a usable driver, in which case
    /// [`Gpu::open`] says why.
    pub fn count() -> u32 {
        Context::device_count().unwrap_or(0)
    }

    /// The device with this CUDA ordinal, through its primary context, which torch and cudarc
    /// use too. Every call for one ordinal gives a handle on the same state.
    pub fn open(ordinal: u32) -> Result<Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        let find = || {
            let gpus = OPEN_GPUS.read().unwrap_or_else(PoisonError::into_inner);
            gpus.iter().find(|gpu| gpu.0.ordinal == ordinal).cloned()
        };
        if let Some(gpu) = find() {
            return Ok(gpu);
        }
        // Making a context is slow, and must not hold up calls on devices that are open.
        let _opening = OPENING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = find() {
            return Ok(gpu);
        }
        let (context, spec) = Context::open(ordinal)?;
        let bounded_waits = env::var_os("FERROGEMM_BOUNDED_WAITS").is_some_and(|flag| flag == "1");
        let (target, spec) = (spec.capability, spec.limited_by_environment()?);
        notice::give(&DeviceSpec { capability: target, ..spec.clone() });
        let instructions_of = (spec.capability < target).then_some(spec.capability);
        let gpu = Self(Arc::new(Shared {
            ordinal,
            spec,
            target,
            driver: Arc::new(context),
            options: BuildOptions { bounded_waits, instructions_of, ..BuildOptions::default() },
            functions: Functions::default(),
            staging: StagingPool::default(),
            is_real: true,
            recorder: None,
        }));
        OPEN_GPUS.write().unwrap_or_else(PoisonError::into_inner).push(gpu.clone());
        Ok(gpu)
    }

    /// A device behind any driver, such as the simulator.
    #[doc(hidden)]
    pub fn with_driver(
        ordinal: u32,
        spec: DeviceSpec,
        driver: Arc<dyn Driver>,
        options: BuildOptions,
    ) -> Self {
        let (functions, is_real, recorder) = (Functions::default(), false, None);
        let target = spec.capability;
        Self(Arc::new(Shared {
            ordinal,
            spec,
            target,
            driver,
            options,
            functions,
            staging: StagingPool::default(),
            is_real,
            recorder,
        }))
    }

    pub(super) fn recording(spec: DeviceSpec, recorder: Arc<Recorder>) -> Self {
        Self(Arc::new(Shared {
            ordinal: 0,
            target: spec.capability,
            spec,
            driver: recorder.clone(),
            options: BuildOptions::default(),
            functions: Functions::default(),
            staging: StagingPool::default(),
            is_real: false,
            recorder: Some(recorder),
        }))
    }

    /// The device's model and limits.
    pub fn spec(&self) -> &DeviceSpec {
        &self.0.spec
    }

    /// The device that this GPU's tensors are on.
    pub fn device(&self) -> Device {
        Device::Cuda(self.0.ordinal)
    }

    /// The device's default stream.
    pub fn default_stream(&self) -> Stream {
        Stream::on(Queue::borrowed(self.clone(), RawStream::default()))
    }

    /// A new stream, which runs independently of the default one.
    pub fn new_stream(&self) -> Result<Stream> {
        Queue::create(self.clone()).map(Stream::on)
    }

    /// How many kernels this device has had to compile or read from the disk cache.
    #[doc(hidden)]
    pub fn loaded_kernels(&self) -> usize {
        self.0.functions.count()
    }

    #[doc(hidden)]
    pub fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether each one's driver knows the other's events, as all real GPUs' do.
    pub(super) fn shares_driver(&self, other: &Self) -> bool {
        self.is(other) || (self.0.is_real && other.0.is_real)
    }

    pub(super) fn staging(&self) -> &StagingPool {
        &self.0.staging
    }

    pub(crate) fn tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        let capability = self.spec().capability;
        if !(TensorMap::marks_size(capability) && spec.is_small()) {
            return self.driver().encode_tensor_map(spec);
        }
        Ok(self.driver().encode_tensor_map(spec)?.for_small_tensor(capability))
    }

    /// The capability and the options that its kernels are compiled with.
    pub(crate) fn target(&self) -> ((u32, u32), BuildOptions) {
        (self.0.target, self.0.options)
    }

    /// Whether kernels are only listed, so that no memory is ever touched.
    pub(crate) fn is_recording(&self) -> bool {
        self.0.recorder.is_some()
    }

    /// The loaded kernel, compiled first if need be.
    #[doc(hidden)]
    pub fn function<K: KernelSpec>(&self, kernel: &K) -> Result<Function> {
        let Shared { spec, target, driver, options, functions, recorder, .. } = &*self.0;
        functions.get_or_build(kernel, || {
            spec.check_is_supported()?;
            match recorder {
                Some(recorder) => Ok(recorder.record(kernel)),
                None => driver.load(&compile(kernel, *target, *options)?, kernel.shared_bytes()),
            }
        })
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", self.device(), self.0.spec.name)
    }
}
