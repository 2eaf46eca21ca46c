//! A candidate of either planner, and the models that price them.

use ferrogemm::internals::{
    BuildOptions, CostModel, GemmPlan, KernelSpec, MixedCostModel, MixedPlan, compile,
};
use ferrogemm::{DeviceSpec, Gpu, Result, Settings};

#[derive(Clone, Copy)]
pub struct Models(CostModel, MixedCostModel);

impl Models {
    pub const FITTED: Self = Self(CostModel::FITTED, MixedCostModel::FITTED);

    /// The coefficients of one of them, with their names.
    pub fn coefficients(&mut self, of_mixed: bool) -> Vec<(&'static str, &mut f32)> {
        if of_mixed { self.1.coefficients() } else { self.0.coefficients() }
    }
}

#[derive(Clone)]
pub enum Plan {
    Gemm(Box<GemmPlan>),
    Mixed(MixedPlan),
}

impl Plan {
    pub fn tiling(&self) -> String {
        match self {
            Self::Gemm(plan) => plan.tiling.to_string(),
            Self::Mixed(plan) => plan.kernel.tiling.to_string(),
        }
    }

    pub fn microseconds_under(&self, models: &Models) -> f32 {
        match self {
            Self::Gemm(plan) => plan.microseconds_under(&models.0),
            Self::Mixed(plan) => plan.microseconds_under(&models.1),
        }
    }

    /// Those under which a call takes this plan.
    pub fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        match self {
            Self::Gemm(plan) => settings.tiling = Some(plan.tiling),
            Self::Mixed(plan) => settings.mixed_tiling = Some(plan.kernel.tiling),
        }
        settings
    }

    /// Equal for plans with the same kernel.
    pub fn source(&self) -> String {
        match self {
            Self::Gemm(plan) => plan.kernel.source(),
            Self::Mixed(plan) => plan.kernel.source(),
        }
    }

    pub fn load(&self, gpu: &Gpu) -> Result<()> {
        match self {
            Self::Gemm(plan) => gpu.function(&plan.kernel).map(drop),
            Self::Mixed(plan) => gpu.function(&plan.kernel).map(drop),
        }
    }

    pub fn list_spills(&self, device: &DeviceSpec) -> Result<()> {
        match self {
            Self::Gemm(plan) => list_spills(&plan.kernel, device),
            Self::Mixed(plan) => list_spills(&plan.kernel, device),
        }
    }
}

fn list_spills(kernel: &impl KernelSpec, device: &DeviceSpec) -> Result<()> {
    let report = compile(kernel, device.capability, BuildOptions::default())?.report();
    if let Some(report) = report.filter(|report| !report.is_clean()) {
        println!("{}: {report:?}", kernel.name());
    }
    Ok(())
}
