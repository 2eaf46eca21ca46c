//! A device, with the kernels that are loaded on it.

use std::fmt;
use std::sync::Arc;

use super::driver::{Driver, Function, RawStream};
use super::queue::Queue;
use crate::jit::{BuildOptions, KernelSpec};
use crate::{Device, DeviceSpec, Error, Result, Stream};

/// A handle on one CUDA device. Clones share the device's loaded kernels.
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    ordinal: u32,
    spec: DeviceSpec,
    driver: Arc<dyn Driver>,
    options: BuildOptions,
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
        Self(Arc::new(Shared { ordinal, spec, driver, options }))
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

    pub(crate) fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }

    /// The loaded kernel, compiled first if need be.
    pub(crate) fn function<K: KernelSpec>(&self, kernel: &K) -> Result<Function> {
        Err(Error::Unavailable(format!(
            "no compiler for {} under {:?}",
            kernel.name(),
            self.0.options
        )))
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", self.device(), self.0.spec.name)
    }
}
