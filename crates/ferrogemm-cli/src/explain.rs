//! `ferrogemm explain`.

use std::io::Write;

use ferrogemm::internals::{BuildOptions, KernelSpec, compile};
use ferrogemm::{DType, Device, DeviceSpec, Gemm, Gpu, Settings, Tensor};

use crate::Result;
use crate::case::{Case, Op, Shape};

#[derive(clap::Args)]
pub struct Arguments {
    /// The sizes, such as 4096x7168x2048
    #[arg(value_name = "MxNxK")]
    shape: Shape,
    /// The operation
    #[arg(long, default_value = "fp8")]
    op: Op,
    /// The model to plan for [default: this machine's first GPU, or else h100]
    #[arg(long, value_name = "MODEL", value_parser = DeviceSpec::named)]
    gpu: Option<DeviceSpec>,
    /// The most multiprocessors to use
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    sm_limit: Option<u32>,
}

/// A row-major view with no memory behind it. Views in different slots lie far apart.
pub fn placeholder(slot: u64, dtype: DType, shape: &[usize]) -> ferrogemm::Result<Tensor<'static>> {
    let strides: Vec<_> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
    // SAFETY: the view is only planned for, which touches no memory.
    unsafe { Tensor::from_raw_parts(slot << 59, dtype, Device::Cuda(0), shape, &strides) }
}

/// The product and its output, to plan for.
pub fn without_memory(case: Case) -> Result<(Gemm<'static>, Tensor<'static>)> {
    let [a, b] = [(0, 1), (1, 3)].map(|(side, slot)| {
        case.factors()[side].operand(
            |shape| placeholder(slot, case.op.input_type(), shape),
            |shape| placeholder(slot + 1, DType::F32, shape),
        )
    });
    let output = placeholder(5, case.op.output_type(), &case.out_shape())?;
    Ok((case.op.gemm([a?, b?]), output))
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
    let case = Case { op: arguments.op, shape: arguments.shape };
    let (gemm, output) = without_memory(case)?;
    let plan = gemm.plan(&device, settings, &output)?;
    writeln!(out, "{case} on {}\n\n{plan}\nkernel:    {}", device.name, plan.kernel.name())?;

    let artifact = compile(&plan.kernel, device.capability, BuildOptions::default())?;
    let report = artifact.report().ok_or("the compiler gave no register report")?;
    writeln!(out, "registers: {} a thread at launch", report.registers)?;
    writeln!(out, "spills:    {} bytes", report.spill_bytes)?;
    for warning in &report.warnings {
        writeln!(out, "warning:   {warning}")?;
    }
    Ok(write!(out, "\n{}", plan.kernel.source())?)
}
