//! All that a product launches.

use std::fmt;

use super::feed::Feed;
use super::mixed_input::MixedPlan;
use super::mixed_input::cost::MixedCostModel;
use super::mixed_input::kernel::MixedKernel;
use super::planner::{GemmPlan, PathKernel};
use super::pre_pass::PrePasses;
use super::sm90::{CostModel, Workload};
use super::tiled::problem::Problem;
use crate::device::Resources;
use crate::jit::KernelSpec;

/// The pre-passes and the kernel for one product on one device.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub(super) pre_passes: PrePasses,
    /// What the kernel's schedule needs first, in words.
    pub(super) group_pass: Option<&'static str>,
    /// The size of the converted operands.
    pub(super) converted_bytes: usize,
    pub(super) main: MainKernel,
    pub(super) resources: Resources,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum MainKernel {
    Tiled(Problem, GemmPlan),
    MixedInput(MixedPlan),
}

impl MainKernel {
    /// Whether it finds the runs of labels itself, of either width.
    pub fn scans_labels(&self) -> bool {
        matches!(self, Self::Tiled(Problem { labels: Some(_), .. }, _))
    }

    pub fn feed(&self) -> Option<Feed> {
        if let Self::Tiled(problem, _) = self { problem.feed } else { None }
    }
}

impl Plan {
    /// What [`Settings::force`](crate::Settings::force) and the tuning file call it.
    pub fn name(&self) -> String {
        match &self.main {
            MainKernel::Tiled(_, plan) => plan.tiling.to_string(),
            MainKernel::MixedInput(plan) => plan.kernel.tiling.to_string(),
        }
    }

    /// The code of the product itself.
    pub fn kernel(&self) -> GemmKernel {
        match &self.main {
            MainKernel::Tiled(_, plan) => GemmKernel::Tiled(plan.kernel),
            MainKernel::MixedInput(plan) => GemmKernel::MixedInput(plan.kernel),
        }
    }

    /// That kernel's launch, unless it is a mixed-input one.
    pub fn tiled(&self) -> Option<GemmPlan> {
        if let MainKernel::Tiled(_, plan) = self.main { Some(plan) } else { None }
    }

    /// The estimated time of the kernel, and of writing and reading any converted operands.
    pub fn microseconds(&self) -> f32 {
        let kernel = match &self.main {
            MainKernel::Tiled(_, plan) => plan.microseconds,
            MainKernel::MixedInput(plan) => plan.microseconds_under(&MixedCostModel::FITTED),
        };
        kernel + 2.0 * self.converted_bytes as f32 / (1e3 * self.resources.memory_gb_per_s as f32)
    }

    /// The kernel's work, for pricing under other coefficients.
    pub fn pricing(&self) -> Pricing {
        match &self.main {
            MainKernel::Tiled(problem, plan) => match plan.kernel {
                PathKernel::Hopper(kernel) => {
                    Pricing::Hopper(Workload::new(problem, kernel, &plan.locality, &self.resources))
                }
                _ => Pricing::Nominal(plan.microseconds),
            },
            MainKernel::MixedInput(plan) => Pricing::MixedInput(*plan),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "plan:      {}", self.name())?;
        for pass in self.pre_passes.describe().iter().map(String::as_str).chain(self.group_pass) {
            writeln!(formatter, "pre-pass:  {pass}")?;
        }
        if let Some(feed) = self.main.feed() {
            writeln!(formatter, "tokens:    {} by the kernel itself", feed.in_words())?;
        }
        match &self.main {
            MainKernel::Tiled(_, plan) => plan.fmt(formatter)?,
            MainKernel::MixedInput(plan) => plan.fmt(formatter)?,
        }
        write!(formatter, "estimate:  {:.1} us", self.microseconds())
    }
}

/// Any kernel that computes a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GemmKernel {
    /// One whose tensor cores read the operands as they lie in shared memory.
    Tiled(PathKernel),
    /// One that dequantizes them in registers.
    MixedInput(MixedKernel),
}

impl KernelSpec for GemmKernel {
    fn name(&self) -> String {
        match self {
            Self::Tiled(kernel) => kernel.name(),
            Self::MixedInput(kernel) => kernel.name(),
        }
    }

    fn source(&self) -> String {
        match self {
            Self::Tiled(kernel) => kernel.source(),
            Self::MixedInput(kernel) => kernel.source(),
        }
    }

    fn shared_bytes(&self) -> u32 {
        match self {
            Self::Tiled(kernel) => kernel.shared_bytes(),
            Self::MixedInput(kernel) => kernel.shared_bytes(),
        }
    }
}

/// The coefficients that `ferrogemm-sweep` fits.
#[derive(Clone, Copy, Debug)]
pub struct CostModels {
    /// Of Hopper's tiled GEMM.
    pub hopper: CostModel,
    /// Of the mixed-input GEMM on every path.
    pub mixed_input: MixedCostModel,
}

impl CostModels {
    /// Those that the planners use.
    pub const FITTED: Self =
        Self { hopper: CostModel::FITTED, mixed_input: MixedCostModel::FITTED };
}

/// A kernel's work, by the model that prices it.
#[derive(Clone, Copy, Debug)]
pub enum Pricing {
    /// [`CostModels::hopper`].
    Hopper(Workload),
    /// [`CostModels::mixed_input`].
    MixedInput(MixedPlan),
    /// Microseconds from nominal rates, which are fitted to nothing.
    Nominal(f32),
}

impl Pricing {
    /// The kernel's estimated time.
    pub fn microseconds_under(&self, models: &CostModels) -> f32 {
        match self {
            Self::Hopper(workload) => models.hopper.microseconds(workload),
            Self::MixedInput(plan) => plan.microseconds_under(&models.mixed_input),
            Self::Nominal(microseconds) => *microseconds,
        }
    }
}
