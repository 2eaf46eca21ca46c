//! A strict PTX simulator that runs ferrogemm's kernels in tests, behind the driver table.
//!
//! It models behaviour, not time. `docs/internals/simulator.md` says what it checks and what it cannot show.

#![warn(missing_docs)]

mod causality;
mod driver;
mod fault;
mod isa;
mod kernel;
mod machine;
mod memory;
mod number;
mod ptx;
mod random;
mod simd;
mod stream_order;
mod units;

use std::sync::Arc;

use ferrogemm::internals::{BuildOptions, TensorMapSpec};
use ferrogemm::{DeviceSpec, Gpu};

use driver::SimulatedDriver;
pub use fault::{Fault, FaultKind};

/// A simulated device. Kernels run within the call that launches them, which returns any
/// [`Fault`] as a driver error.
pub struct Simulator {
    driver: Arc<SimulatedDriver>,
    gpu: Gpu,
}

impl Simulator {
    /// Poses as `spec`. The seed fixes the order of warps, clusters and asynchronous work.
    pub fn new(spec: DeviceSpec, seed: u64) -> Self {
        let driver = Arc::new(SimulatedDriver::new(spec.clone(), seed));
        let options = BuildOptions { ptx_only: true, ..BuildOptions::default() };
        Self { gpu: Gpu::with_driver(0, spec, driver.clone(), options), driver }
    }

    /// The handle through which the library uses this device.
    pub fn gpu(&self) -> Gpu {
        self.gpu.clone()
    }

    /// The fault behind the latest driver error.
    pub fn last_fault(&self) -> Option<Fault> {
        self.driver.device().last_fault.clone()
    }

    /// How many allocations of global memory there are, counting one for each loaded kernel.
    pub fn allocations(&self) -> usize {
        self.driver.device().allocations()
    }

    /// From now on, every stream belongs to a green context with these limits.
    pub fn partition(&self, sms: u32, largest_cluster: u32) {
        self.driver.device().partition = Some((sms, largest_cluster));
    }

    /// Rewrites the PTX of each kernel that is loaded from now on, to plant a fault in it.
    pub fn tamper_with_ptx(&self, edit: impl Fn(&str) -> String + Send + 'static) {
        self.driver.device().edit_ptx = Box::new(edit);
    }

    /// Edits each tensor map that is encoded from now on, to plant a fault in it.
    pub fn tamper_with_tensor_maps(&self, edit: impl Fn(&mut TensorMapSpec) + Send + 'static) {
        self.driver.device().edit_tensor_map = Box::new(edit);
    }
}
