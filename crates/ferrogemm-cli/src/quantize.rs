//! `ferrogemm quantize`.

use std::io::Write;
use std::path::{Path, PathBuf};

use ferrogemm::Format;
use ferrogemm_checkpoint::{Checkpoint, Conversion, Pattern, Summary, printable};
use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::{Result, hub};

/// Of the layers that no layout fits. The config lists them all.
const MOST_NAMED: usize = 8;
const WITHOUT_PATCH: &str = "without ferrogemm.patch_transformers()";

#[derive(clap::Args)]
pub struct Arguments {
    /// A model's folder, with config.json and safetensors files, or its OWNER/NAME on the Hub
    #[arg(value_name = "IN")]
    source: PathBuf,
    /// A new or empty folder
    #[arg(value_name = "OUT")]
    target: PathBuf,
    /// fp8, mxfp8, mxfp4, nvfp4, int4, or a variant such as int4_g32_zp. Without it: fp8, and some
    /// models' stacked experts stay as they are
    #[arg(long, value_parser = format)]
    format: Option<Format>,
    /// Layers to leave alone, such as layers.0, '*.down_proj' or 're:model\.visual'
    #[arg(long, value_name = "PATTERN")]
    skip: Vec<Pattern>,
}

fn format(name: &str) -> std::result::Result<Format, &'static str> {
    let format = if name == "fp8" { Some(Format::FP8_BLOCK) } else { name.parse().ok() };
    (format.filter(|&format| Conversion::writes(format)))
        .ok_or("expected fp8, mxfp8, mxfp4, nvfp4 or int4[_g32|_g64][_f16][_zp]")
}

pub fn run(arguments: &Arguments, python: Option<&Path>, out: &mut impl Write) -> Result<()> {
    let checkpoint = Checkpoint::open(hub::folder(&arguments.source, python)?)?;
    let conversion = match arguments.format {
        Some(format) => Conversion::to(&checkpoint, format, &arguments.skip)?,
        None => Conversion::new(&checkpoint, &arguments.skip)?,
    };
    let template = "quantizing {bar:30} {decimal_bytes}/{decimal_total_bytes}, {eta} left";
    let progress = ProgressBar::new(conversion.source_bytes())
        .with_style(ProgressStyle::with_template(template)?)
        .with_finish(ProgressFinish::AndClear);
    let summary = conversion.write(&arguments.target, move |bytes| progress.inc(bytes))?;

    let [before, after] = [conversion.source_bytes(), summary.bytes].map(DecimalBytes);
    let target = printable(&arguments.target.to_string_lossy());
    writeln!(out, "Wrote {target}: {after}, from {before}")?;
    match arguments.format.unwrap_or(Format::FP8_BLOCK) {
        Format::FP8_BLOCK => writeln!(out, "{:>6} in block FP8", summary.quantized)?,
        format => writeln!(out, "{:>6} in {format}", summary.quantized)?,
    }
    for (reason, count) in &summary.kept {
        writeln!(out, "{count:>6} unchanged: {reason}")?;
    }
    notes(&summary).iter().try_for_each(|note| Ok(writeln!(out, "note: {}", printable(note))?))
}

fn notes(summary: &Summary) -> Vec<String> {
    let not_copied = |file: &PathBuf| format!("{} was not copied", file.display());
    let mut notes = Vec::from_iter(summary.not_copied.iter().map(not_copied));
    let unfit = summary.unfit.iter().take(MOST_NAMED);
    notes.extend(unfit.map(|module| format!("no layout fits {module:.200}")));
    if let count @ 1.. = summary.unfit.len().saturating_sub(MOST_NAMED) {
        notes.push(format!("no layout fits {count} more, which config.json lists"));
    }
    if let count @ 1.. = summary.rounded_again {
        notes.push(format!(
            "{count} had another format or other blocks, and were rounded a second time"
        ));
    }
    if let count @ 1.. = summary.with_partial_blocks {
        let warning = format!("transformers misreads those on a CPU {WITHOUT_PATCH}");
        notes.push(format!("{count} have a size that is no multiple of 128. {warning}"));
    }
    if summary.has_conv1d {
        let warning = format!("transformers misreads those on a GPU {WITHOUT_PATCH}");
        notes.push(format!("the model has Conv1D layers. {warning}"));
    }
    if summary.experts_need_patch {
        notes.push(format!("transformers 5.17 can misread these experts {WITHOUT_PATCH}"));
    }
    notes
}
