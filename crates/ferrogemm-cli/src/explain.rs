//! `ferrogemm explain`.

use std::io::Write;

use ferrogemm::internals::{BuildOptions, KernelSpec, Planned, ProductKind, compile};
use ferrogemm::{DeviceSpec, Gpu, Settings};

use crate::Result;
use crate::case::{Grouping, KindParser, Shape, without_memory};

#[derive(clap::Args)]
pub struct Arguments {
    /// The sizes, such as 4096x7168x2048
    #[arg(id = "shapes", value_name = "MxNxK")]
    shape: Shape,
    /// The operation, by name or as two formats such as row:row
    #[arg(long, default_value = "fp8", value_parser = KindParser)]
    op: ProductKind,
    #[command(flatten)]
    grouping: Grouping,
    /// The model to plan for [default: this machine's first GPU, or else h100]
    #[arg(long, value_name = "MODEL", value_parser = DeviceSpec::named)]
    gpu: Option<DeviceSpec>,
    /// The most multiprocessors to use
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    sm_limit: Option<u32>,
    /// The plan to show in place of the usual one
    #[arg(long, value_name = "NAME", hide = true)]
    plan: Option<String>,
}

pub fn device_or_default(named: Option<DeviceSpec>) -> Result<DeviceSpec> {
    Ok(match named {
        Some(device) => device.limited_by_environment()?,
        None if Gpu::count() > 0 => Gpu::open(0)?.spec().clone(),
        None => DeviceSpec::named("h100")?.limited_by_environment()?,
    })
}

pub fn run(arguments: Arguments, out: &mut impl Write) -> Result<()> {
    let device = device_or_default(arguments.gpu)?;
    let mut settings = Settings::default();
    settings.sm_limit = arguments.sm_limit;
    settings.force(arguments.plan);
    let case = arguments.grouping.case(arguments.op, arguments.shape);
    // SAFETY: it is only planned for.
    let (gemm, output) = unsafe { without_memory(&case)? };
    let plan = gemm.plan(&device, settings, &output)?;
    let kernel = plan.kernel();
    writeln!(out, "{case} on {}\n\n{plan}\nkernel:    {}", device.name, kernel.name())?;

    let artifact = compile(&kernel, device.capability, BuildOptions::default())?;
    let report = artifact.report().ok_or("the compiler gave no register report")?;
    writeln!(out, "registers: {} a thread at launch", report.registers)?;
    writeln!(out, "spills:    {} bytes", report.spill_bytes)?;
    for warning in &report.warnings {
        writeln!(out, "warning:   {warning}")?;
    }
    Ok(write!(out, "\n{}", kernel.source())?)
}
