//! `ferrogemm quantize`.

use std::io::Write;
use std::path::PathBuf;

use ferrogemm_checkpoint::{Checkpoint, Conversion, Pattern};
use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// A model's folder, with config.json and safetensors files
    #[arg(value_name = "IN")]
    source: PathBuf,
    /// A new or empty folder
    #[arg(value_name = "OUT")]
    target: PathBuf,
    /// Layers to leave alone, such as layers.0, '*.down_proj' or 're:model\.visual'
    #[arg(long, value_name = "PATTERN")]
    skip: Vec<Pattern>,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let checkpoint = Checkpoint::open(&arguments.source)?;
    let conversion = Conversion::new(&checkpoint, &arguments.skip)?;
    let template = "quantizing {bar:30} {decimal_bytes}/{decimal_total_bytes}, {eta} left";
    let progress = ProgressBar::new(conversion.source_bytes())
        .with_style(ProgressStyle::with_template(template)?)
        .with_finish(ProgressFinish::AndClear);
    let summary = conversion.write(&arguments.target, move |bytes| progress.inc(bytes))?;

    let [before, after] = [conversion.source_bytes(), summary.bytes].map(DecimalBytes);
    writeln!(out, "Wrote {}: {after}, from {before}", arguments.target.display())?;
    writeln!(out, "{:>6} in block FP8", summary.quantized)?;
    for (reason, count) in &summary.kept {
        writeln!(out, "{count:>6} unchanged: {reason}")?;
    }
    for file in &summary.not_copied {
        writeln!(out, "note: {} was not copied", file.display())?;
    }
    if let count @ 1.. = summary.rounded_again {
        writeln!(out, "note: {count} had smaller blocks, and were rounded a second time")?;
    }
    if let count @ 1.. = summary.with_partial_blocks {
        let warning = "transformers misreads those on a CPU without ferrogemm.patch_transformers()";
        writeln!(out, "note: {count} have a size that is no multiple of 128. {warning}")?;
    }
    if summary.has_conv1d {
        let warning = "transformers misreads those on a GPU without ferrogemm.patch_transformers()";
        writeln!(out, "note: the model has Conv1D layers. {warning}")?;
    }
    Ok(())
}
