//! `ferrogemm bench`.

mod data;
mod workload;

use std::io::{self, Write};
use std::time::Duration;

use clap::ValueEnum;
use ferrogemm::{Error, Gpu, Stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
pub use workload::prepare;

use crate::Result;
use crate::case::{Case, Op, Shape};

/// Layers of DeepSeek-V3 and Qwen3, from decoding to prefill.
const GPU_CASES: &[Case] = &[
    Case::new(Op::Fp8, [1, 4096, 7168]),
    Case::new(Op::Fp8, [64, 24576, 1536]),
    Case::new(Op::Fp8, [128, 7168, 16384]),
    Case::new(Op::Fp8, [1024, 4096, 7168]),
    Case::new(Op::Fp8, [4096, 4096, 7168]),
    Case::new(Op::Fp8, [4096, 7168, 16384]),
    Case::new(Op::Fp8, [4096, 10240, 5120]),
    Case::new(Op::Wgrad, [4096, 7168, 4096]),
    Case::new(Op::Wgrad, [7168, 2048, 4096]),
    Case::new(Op::Bf16, [1, 4096, 7168]),
    Case::new(Op::Bf16, [128, 7168, 2048]),
    Case::new(Op::Bf16, [4096, 4096, 7168]),
];

const CPU_CASES: &[Case] = &[
    Case::new(Op::Fp8, [1, 1024, 1024]),
    Case::new(Op::Fp8, [128, 1024, 1024]),
    Case::new(Op::Fp8, [1024, 1024, 1024]),
    Case::new(Op::Wgrad, [512, 1024, 1024]),
    Case::new(Op::Bf16, [1, 1024, 1024]),
    Case::new(Op::Bf16, [1024, 1024, 1024]),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Sizes to time, such as 4096x7168x2048 [default: a set that suits the device]
    #[arg(value_name = "MxNxK")]
    shapes: Vec<Shape>,
    /// Operations to time, separated by commas [default: all]
    #[arg(long = "op", value_name = "OP", value_delimiter = ',')]
    ops: Vec<Op>,
    /// auto (the first GPU, or else the CPU), cpu, cuda or cuda:N
    #[arg(long, default_value = "auto", value_parser = parse_device)]
    device: DeviceChoice,
    /// Print one JSON object in place of the table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy)]
enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(u32),
}

fn parse_device(text: &str) -> std::result::Result<DeviceChoice, &'static str> {
    let ordinal = text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
    match text {
        "auto" => Ok(DeviceChoice::Auto),
        "cpu" => Ok(DeviceChoice::Cpu),
        "cuda" => Ok(DeviceChoice::Cuda(0)),
        _ => ordinal.map(DeviceChoice::Cuda).ok_or("expected auto, cpu, cuda or cuda:N"),
    }
}

impl Arguments {
    fn gpu(&self) -> Result<Option<Gpu>> {
        match self.device {
            DeviceChoice::Cpu => Ok(None),
            DeviceChoice::Cuda(ordinal) => Ok(Some(Gpu::open(ordinal)?)),
            DeviceChoice::Auto => match Gpu::open(0) {
                Err(Error::Unavailable(_)) => {
                    let note = "No GPU found (`ferrogemm doctor` says why), so this times the CPU.";
                    writeln!(io::stderr(), "{note}")?;
                    Ok(None)
                }
                gpu => Ok(Some(gpu?)),
            },
        }
    }

    fn cases(&self, defaults: &[Case]) -> Vec<Case> {
        let ops = if self.ops.is_empty() { Op::value_variants() } else { &self.ops };
        if self.shapes.is_empty() {
            return defaults.iter().filter(|case| ops.contains(&case.op)).copied().collect();
        }
        ops.iter()
            .flat_map(|&op| self.shapes.iter().map(move |&shape| Case { op, shape }))
            .collect()
    }
}

struct Measurement {
    case: Case,
    microseconds: f64,
    tflops: f64,
    gb_per_s: f64,
    relative_error: f64,
}

impl Measurement {
    fn take(case: Case, stream: &Stream) -> Result<Self> {
        let mut workload = prepare(case, stream)?;
        let relative_error = workload.verify()?;
        let seconds = workload.seconds_per_call(std::slice::from_ref(stream))?[0];
        Ok(Self {
            case,
            microseconds: seconds * 1e6,
            tflops: case.flops() / seconds / 1e12,
            gb_per_s: (case.input_bytes() + case.output_bytes()) / seconds / 1e9,
            relative_error,
        })
    }

    fn row(&self) -> String {
        let Shape { m, n, k } = self.case.shape;
        let [m, n, k] = [m, n, k].map(|size| size.to_string());
        let [time, tflops, rate] = [self.microseconds, self.tflops, self.gb_per_s].map(figure);
        let error = format!("{:.1e}", self.relative_error);
        table_row([self.case.op.name(), &m, &n, &k, &time, &tflops, &rate, &error])
    }

    fn json(&self) -> serde_json::Value {
        let Shape { m, n, k } = self.case.shape;
        json!({
            "op": self.case.op.name(),
            "m": m,
            "n": n,
            "k": k,
            "microseconds": self.microseconds,
            "tflops": self.tflops,
            "gb_per_s": self.gb_per_s,
            "relative_error": self.relative_error,
        })
    }
}

/// Three significant digits or more, whether the figure is a CPU's or a GPU's.
fn figure(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}

fn table_row([op, m, n, k, time, tflops, rate, error]: [&str; 8]) -> String {
    format!("{op:<5} {m:>6} {n:>6} {k:>6} {time:>10} {tflops:>9} {rate:>8} {error:>8}")
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let (stream, name, defaults) = match arguments.gpu()? {
        Some(gpu) => (gpu.new_stream()?, gpu.spec().name.clone(), GPU_CASES),
        None => (Stream::cpu(), crate::doctor::cpu_name(), CPU_CASES),
    };
    let cases = arguments.cases(defaults);
    if !arguments.json {
        let heading = table_row(["op", "M", "N", "K", "time (us)", "TFLOPS", "GB/s", "error"]);
        writeln!(out, "{}: {name}\n\n{heading}", stream.device())?;
    }
    let progress = ProgressBar::new(cases.len() as u64)
        .with_style(ProgressStyle::with_template("{spinner} {bar:30} {pos}/{len} {msg}")?)
        .with_finish(ProgressFinish::AndClear);
    progress.enable_steady_tick(Duration::from_millis(100));
    let mut results = Vec::new();
    for case in cases {
        progress.set_message(case.to_string());
        let result =
            Measurement::take(case, &stream).map_err(|error| format!("{case}: {error}"))?;
        if !arguments.json {
            progress.suspend(|| writeln!(out, "{}", result.row()))?;
        }
        results.push(result.json());
        progress.inc(1);
    }
    progress.finish_and_clear();
    if arguments.json {
        let report = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "device": stream.device().to_string(),
            "device_name": name,
            "results": results,
        });
        writeln!(out, "{report:#}")?;
    }
    Ok(())
}
