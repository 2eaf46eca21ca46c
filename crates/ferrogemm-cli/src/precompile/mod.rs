//! `ferrogemm precompile`.

mod architecture;
mod attention;
mod config;
mod experts;
mod kernels;
mod layer;
mod matrix;
mod model;
mod projections;
mod tensors;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use clap::value_parser;
use ferrogemm::internals::{
    BuildOptions, DiskCache, KernelSpec, ProductKind, RecordedKernel, compile, is_cached,
    set_cache_folder,
};
use ferrogemm::{DeviceSpec, Settings};
use layer::{Layer, Weights};
use projections::Parallelism;

use crate::cache::{NO_FOLDER, kernels};
use crate::case::KindParser;
use crate::{Result, explain, parallel};

const MOST_ROWS: i64 = 1 << 20;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
pub struct Arguments {
    /// Weights as NxK, or as GxNxK for G experts
    #[arg(value_name = "SHAPE", group = "what")]
    shapes: Vec<Weights>,
    /// A Hugging Face model's folder, or only its config.json
    #[arg(long, value_name = "PATH", group = "what")]
    config: Option<PathBuf>,
    /// The model's degree of tensor parallelism
    #[arg(long, value_name = "DEGREE", default_value = "1", requires = "config")]
    tp: NonZeroUsize,
    /// Its degree of expert parallelism. With 1, experts are split by --tp
    #[arg(long, value_name = "DEGREE", default_value = "1", requires = "config")]
    ep: NonZeroUsize,
    /// The operations [default: the model's, or fp8 for shapes]
    #[arg(long, value_delimiter = ',', value_parser = KindParser)]
    op: Vec<ProductKind>,
    /// The most rows or tokens in a call, and in one expert's group
    #[arg(long, value_name = "M", default_value = "16384", value_parser = value_parser!(u32).range(1..=MOST_ROWS))]
    max_m: u32,
    /// The model to plan for [default: this machine's first GPU, or else h100]
    #[arg(long, value_name = "MODEL", value_parser = DeviceSpec::named)]
    gpu: Option<DeviceSpec>,
    /// Limits on the multiprocessors to prepare for, besides having all of them
    #[arg(long, value_name = "COUNT", value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    sm_limit: Vec<u32>,
    /// Prepare for batch-invariant mode instead of the usual one
    #[arg(long)]
    batch_invariant: bool,
    /// Prepare for FP8 products without promotion instead
    #[arg(long)]
    fast_accumulation: bool,
    /// The folder to fill [default: the cache]
    #[arg(long, short, value_name = "FOLDER")]
    output: Option<PathBuf>,
    /// How many kernels to compile at a time [default: one for each core]
    #[arg(long, short, value_name = "COUNT")]
    jobs: Option<NonZeroUsize>,
    /// Only print the kernels' names
    #[arg(long)]
    list: bool,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let start = Instant::now();
    let layers = arguments.layers()?;
    let device = explain::device_or_default(arguments.gpu.clone())?;
    layers.iter().try_for_each(|layer| writeln!(out, "{layer}"))?;
    // Plans follow the tuning file of the folder that will serve them.
    set_cache_folder(arguments.output.clone());
    let (settings, most_tokens) = (arguments.settings(), arguments.max_m as usize);
    let needed = kernels::needed(&layers, &device, &settings, most_tokens, |count, turn| {
        parallel::run("planning", count, arguments.jobs, turn)
    })?;
    let summary = format!("{} for {}", kernels(needed.len()), device.name);
    if arguments.list {
        needed.iter().try_for_each(|kernel| writeln!(out, "  {}", kernel.name()))?;
        return Ok(writeln!(out, "{summary}")?);
    }

    let cache = DiskCache::current().ok_or(NO_FOLDER)?;
    let (folder, options) = (cache.folder().display(), BuildOptions::default());
    let find_missing = || -> Result<Vec<&RecordedKernel>> {
        let mut missing = Vec::new();
        for kernel in &needed {
            missing.extend((!is_cached(kernel, device.capability, options)?).then_some(kernel));
        }
        Ok(missing)
    };
    let missing = find_missing()?;
    if !missing.is_empty() {
        let count = kernels(missing.len());
        cache
            .check_writable()
            .map_err(|error| format!("cannot add {count} to {folder}: {error}"))?;
        parallel::run("compiling", missing.len(), arguments.jobs, |index| {
            compile(missing[index], device.capability, options).map(drop)
        })?;
        if let lost @ 1.. = find_missing()?.len() {
            return Err(format!("{folder} did not keep {}. Is it full?", kernels(lost)).into());
        }
    }
    let (compiled, seconds) = (missing.len(), start.elapsed().as_secs_f64());
    Ok(writeln!(out, "{summary} in {folder}; compiled {compiled} in {seconds:.1} s")?)
}

impl Arguments {
    fn layers(&self) -> Result<Vec<Layer>> {
        let ops = if self.op.is_empty() { &[ProductKind::FP8] } else { &self.op[..] };
        let mut layers = Vec::new();
        for &weights in &self.shapes {
            for &op in ops {
                layers.push(Layer::product(op, weights)?);
            }
        }
        if let Some(path) = &self.config {
            let parallelism = Parallelism { tensor: self.tp.get(), expert: self.ep.get() };
            layers.extend(model::layers(path, &self.op, parallelism)?);
        }
        layers.sort_by_cached_key(Layer::place);
        layers.dedup();
        Ok(layers)
    }

    fn settings(&self) -> Vec<Settings> {
        let with_limit = |sm_limit| {
            let mut settings = Settings::default();
            (settings.sm_limit, settings.batch_invariant) = (sm_limit, self.batch_invariant);
            settings.fast_accumulation = self.fast_accumulation;
            settings
        };
        self.sm_limit.iter().copied().map(Some).chain([None]).map(with_limit).collect()
    }
}
