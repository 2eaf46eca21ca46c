//! A device, with the kernels that are loaded on it.

use std::fmt;
use std::sync::Arc;

use super::driver::{Driver, Function, RawStream};
use super::functions::Functions;
use super::queue::Queue;
use crate::jit::{BuildOptions, KernelSpec, compile};
use crate::{Device, DeviceSpec, Result, Stream};

/// A handle on one CUDA device. Clones share the device's loaded kernels.
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    ordinal: u32,
    spec: DeviceSpec,
    driver: Arc<dyn Driver>,
    options: BuildOptions,
    functions: Functions,
}

impl Gpu {
    /// A device behind any driver, such as the simulator.
    #[doc(hidden)]
    pub fn with_driver(
        ordinal: u32,
        spec: DeviceSpec,
        driver: Arc<dyn Driver>,
        options: BuildOptions,
    ) -> Self {
        Self(Arc::new(Shared { ordinal, spec, driver, options, functions: Functions::default() }))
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

    /// The loaded kernel, compiled first if need be.
    #[doc(hidden)]
    pub fn function<K: KernelSpec>(&self, kernel: &K) -> Result<Function> {
        let Shared { spec, driver, options, functions, .. } = &*self.0;
        functions.get_or_build(kernel, || {
            driver.load(&compile(kernel, spec.capability, *options)?, kernel.shared_bytes())
        })
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", self.device(), self.0.spec.name)
    }
}
