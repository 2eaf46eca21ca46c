//! `ferrogemm bench`.

mod data;
mod workload;

use std::io::{self, Write};
use std::time::Duration;

use ferrogemm::internals::{Output, Part, ProductCase, ProductKind};
use ferrogemm::{Error, Gpu, Stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
pub use workload::Workload;

use crate::Result;
use crate::case::{Grouping, KindParser, Shape, USUAL_KINDS};

type DefaultCase = (ProductKind, [usize; 3]);

/// Layers of DeepSeek-V3 and Qwen3, from decoding to prefill.
const GPU_CASES: &[DefaultCase] = &[
    (ProductKind::FP8, [1, 4096, 7168]),
    (ProductKind::FP8, [64, 24576, 1536]),
    (ProductKind::FP8, [128, 7168, 16384]),
    (ProductKind::FP8, [1024, 4096, 7168]),
    (ProductKind::FP8, [4096, 4096, 7168]),
    (ProductKind::FP8, [4096, 7168, 16384]),
    (ProductKind::FP8, [4096, 10240, 5120]),
    (ProductKind::WGRAD, [4096, 7168, 4096]),
    (ProductKind::WGRAD, [7168, 2048, 4096]),
    (ProductKind::BF16, [1, 4096, 7168]),
    (ProductKind::BF16, [128, 7168, 2048]),
    (ProductKind::BF16, [4096, 4096, 7168]),
];

const CPU_CASES: &[DefaultCase] = &[
    (ProductKind::FP8, [1, 1024, 1024]),
    (ProductKind::FP8, [128, 1024, 1024]),
    (ProductKind::FP8, [1024, 1024, 1024]),
    (ProductKind::WGRAD, [512, 1024, 1024]),
    (ProductKind::BF16, [1, 1024, 1024]),
    (ProductKind::BF16, [1024, 1024, 1024]),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Sizes to time, such as 4096x7168x2048 [default: a set that suits the device]
    #[arg(value_name = "MxNxK")]
    shapes: Vec<Shape>,
    /// Operations to time, separated by commas: names, or two formats such as row:row. The default
    /// is fp8, wgrad and bf16
    #[arg(long = "op", value_name = "OP", value_delimiter = ',', value_parser = KindParser)]
    ops: Vec<ProductKind>,
    #[command(flatten)]
    grouping: Grouping,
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

    fn cases(&self, defaults: &[DefaultCase]) -> Vec<ProductCase> {
        let kinds = if self.ops.is_empty() { &USUAL_KINDS } else { &self.ops[..] };
        let mut cases = Vec::new();
        for &kind in kinds {
            // A kind without shapes of its own borrows those of block FP8.
            let like = match kind {
                _ if USUAL_KINDS.contains(&kind) => kind,
                ProductKind { accumulates: true, .. } => ProductKind::WGRAD,
                _ => ProductKind::FP8,
            };
            let usual = defaults.iter().filter(|case| case.0 == like && self.shapes.is_empty());
            let shapes = usual.map(|case| Shape(case.1)).chain(self.shapes.iter().copied());
            cases.extend(shapes.map(|shape| self.grouping.case(kind, shape)));
        }
        cases
    }
}

struct Measurement {
    case: ProductCase,
    microseconds: f64,
    tflops: f64,
    gb_per_s: f64,
    relative_error: f64,
}

impl Measurement {
    fn take(case: ProductCase, stream: &Stream) -> Result<Self> {
        let mut workload = Workload::new(&case, stream)?;
        let relative_error = workload.verify()?;
        let seconds = workload.seconds_per_call(std::slice::from_ref(stream))?[0];
        Ok(Self {
            case,
            microseconds: seconds * 1e6,
            tflops: case.whole_shape().iter().fold(2.0, |flops, &size| flops * size as f64)
                / seconds
                / 1e12,
            gb_per_s: (bytes_read(&case)? + bytes(&case.output())) / seconds / 1e9,
            relative_error,
        })
    }

    fn row(&self, op_width: usize) -> String {
        let [m, n, k] = self.case.shape.map(|size| size.to_string());
        let [time, tflops, rate] = [self.microseconds, self.tflops, self.gb_per_s].map(figure);
        let error = format!("{:.1e}", self.relative_error);
        table_row(
            op_width,
            [&self.case.kind.to_string(), &m, &n, &k, &time, &tflops, &rate, &error],
        )
    }

    fn json(&self) -> serde_json::Value {
        let [m, n, k] = self.case.shape;
        json!({
            "op": self.case.kind.to_string(),
            "m": m,
            "n": n,
            "k": k,
            "groups": self.case.groups,
            "microseconds": self.microseconds,
            "tflops": self.tflops,
            "gb_per_s": self.gb_per_s,
            "relative_error": self.relative_error,
        })
    }
}

fn bytes(Output { dtype, shape }: &Output) -> f64 {
    shape.iter().fold(dtype.size() as f64, |bytes, &size| bytes * size as f64)
}

/// What a call must read: values, scales and the output that it adds to.
fn bytes_read(case: &ProductCase) -> Result<f64> {
    let operands = case.inputs()?.into_iter().filter(|input| input.0 != Part::Offsets);
    let addend = case.kind.accumulates.then(|| case.output());
    Ok(operands.map(|input| input.1).chain(addend).map(|tensor| bytes(&tensor)).sum())
}

/// Three significant digits or more, whether the figure is a CPU's or a GPU's.
fn figure(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}

fn table_row(op_width: usize, [op, m, n, k, time, tflops, rate, error]: [&str; 8]) -> String {
    format!("{op:<op_width$} {m:>6} {n:>6} {k:>6} {time:>10} {tflops:>9} {rate:>8} {error:>8}")
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let (stream, name, defaults) = match arguments.gpu()? {
        Some(gpu) => (gpu.new_stream()?, gpu.spec().name.clone(), GPU_CASES),
        None => (Stream::cpu(), crate::doctor::cpu_name(), CPU_CASES),
    };
    let cases = arguments.cases(defaults);
    let op_width = cases.iter().map(|case| case.kind.to_string().len()).fold(5, usize::max);
    if !arguments.json {
        let groups =
            cases.first().and_then(|case| case.groups).map(|count| format!(", {count} groups"));
        let heading =
            table_row(op_width, ["op", "M", "N", "K", "time (us)", "TFLOPS", "GB/s", "error"]);
        writeln!(out, "{}: {name}{}\n\n{heading}", stream.device(), groups.unwrap_or_default())?;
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
            progress.suspend(|| writeln!(out, "{}", result.row(op_width)))?;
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
