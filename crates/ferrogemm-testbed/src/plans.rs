//! Listing a product's plans, and forcing one.

use std::fmt::Display;

use ferrogemm::internals::{GemmPlan, Plan, Planned};
use ferrogemm::{DeviceSpec, Settings, Stream, Tensor};

/// The candidates that take a tiled kernel.
pub fn tiled_plans(
    product: &impl Planned,
    device: &DeviceSpec,
    settings: Settings,
    out: &Tensor<'_>,
) -> Vec<GemmPlan> {
    product.candidates(device, settings, out).unwrap().iter().filter_map(Plan::tiled).collect()
}

/// The same stream, on which calls take the plan of this name, if there is one.
pub fn forcing(stream: &Stream, plan: Option<impl Display>) -> Stream {
    let mut settings = stream.settings();
    settings.force(plan);
    stream.clone().with_settings(settings)
}
