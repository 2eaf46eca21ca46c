//! Tilings that `ferrogemm tune` found fastest, and the file that holds them. The command's
//! manual has its format.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fmt, str};

use rustc_hash::FxHashMap;

use super::job::{GemmJob, Grouping};
use super::kind::{Input, ProductKind};
use super::tiled::problem::{Problem, is_transposable};
use crate::device::{KernelPath, Resources};
use crate::format::Factor;
use crate::jit::DiskCache;
use crate::{DeviceSpec, Error, Format, Result, Settings};

const FILE_NAME: &str = "tuning.txt";
const HEADING: &str = "ferrogemm tuning";
const VERSION: &str = "1";
const MOST_BYTES: usize = 8 << 20;

/// A product on a model of GPU.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// Multiprocessors in use, MiB of L2 and GB/s of memory. Unlike the product name, these are
    /// the same whether the GPU is at hand or only planned for.
    gpu: [u32; 3],
    op: String,
    shape: [u32; 3],
}

/// A GPU may take two paths, whose tilings share names but not speeds.
const PORTABLE_PREFIX: &str = "portable_";
/// Comes between a kind and its number of groups.
const GROUPS_SEPARATOR: char = '/';

fn gpu_of(resources: &Resources) -> [u32; 3] {
    [resources.sms, resources.l2_bytes >> 20, resources.memory_gb_per_s]
}

/// What an entry says of its product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TunedProduct {
    kind: ProductKind,
    /// As in a [`ProductCase`](super::case::ProductCase), like the shape.
    groups: Option<u32>,
    pub shape: [u32; 3],
}

impl TunedProduct {
    /// `None` for products that cannot be tuned.
    pub fn of(job: &GemmJob, resources: &Resources) -> Option<Self> {
        let (product, [batch, m, n, k]) =
            (&job.product, job.typical_sizes().map(|size| size as u32));
        // An entry serves activations whatever rows share their scales.
        let input = |factor: &Factor, has_row_scales: bool| match factor.scales {
            None => Input::Plain(factor.values.dtype),
            Some(scales) => {
                let rows = if has_row_scales { 1 } else { scales.rows_per_scale() };
                Input::Scaled(scales.format.with_block_rows(rows))
            }
        };
        let accumulates = product.c.is_some();
        // One scale for each channel takes other tiles than one for each channel and 128 of K.
        let b = match input(&product.b, n == 1) {
            Input::Scaled(Format::FP8_TOKEN) if Problem::of(job, resources).b.scales_tile => {
                Input::Scaled(Format::FP8_ROW)
            }
            other => other,
        };
        let kind = ProductKind { inputs: [input(&product.a, true), b], accumulates };
        let groups = match job.grouping {
            Grouping::None if batch == 1 => None,
            Grouping::Rows(_) => Some(batch),
            Grouping::K(_) if accumulates => Some(batch),
            _ => return None,
        };
        let is_k_major = |(factor, [_, len, k]): (&Factor, [usize; 3])| {
            !is_transposable(&factor.values, len, k, resources.path)
        };
        let has_usual_output =
            product.out.dtype == kind.output() && product.c.is_none_or(|c| c == product.out);
        // Entries were timed on kernels that promote, and whose tokens come by TMA.
        let skips_promotion = resources.may_skip_promotion && {
            let problem = Problem::of(job, resources);
            problem.is_scaled() && !problem.is_promoted
        };
        let has_usual_kernel = job.tokens.is_none() && !skips_promotion;
        (has_usual_output && has_usual_kernel && product.factors().into_iter().all(is_k_major))
            .then_some(Self { kind, groups, shape: [m, n, k] })
    }

    /// Its `OP` in the file, on a tuned path.
    pub fn op(&self) -> String {
        match self.groups {
            None => self.kind.to_string(),
            Some(groups) => format!("{}{GROUPS_SEPARATOR}{groups}", self.kind),
        }
    }

    /// `None` for an operation of another release.
    fn parse(op: &str, shape: [u32; 3]) -> Option<Self> {
        let (kind, groups) = match op.split_once(GROUPS_SEPARATOR) {
            Some((kind, groups)) => (kind, Some(groups.parse().ok()?)),
            None => (op, None),
        };
        Some(Self { kind: kind.parse().ok()?, groups, shape })
    }
}

/// The name of the job's tuned plan, from the file as it was when this process first planned.
pub(super) fn stored(job: &GemmJob, resources: &Resources) -> Option<&'static str> {
    /// The GPU, whether its path is the portable one, and the product.
    type Served = ([u32; 3], bool, TunedProduct);
    static STORED: OnceLock<FxHashMap<Served, String>> = OnceLock::new();
    let names = STORED.get_or_init(|| {
        let read = Tuning::path().map(|path| Tuning::read(&path)).transpose();
        let Tuning(entries) =
            read.inspect_err(|error| log::warn!("{error}")).ok().flatten().unwrap_or_default();
        let understood = entries.into_iter().filter_map(|(Key { gpu, op, shape }, name)| {
            let portable = op.strip_prefix(PORTABLE_PREFIX);
            Some((
                (gpu, portable.is_some(), TunedProduct::parse(portable.unwrap_or(&op), shape)?),
                name,
            ))
        });
        understood.collect()
    });
    if names.is_empty() {
        return None;
    }
    let is_portable = resources.path == KernelPath::Portable;
    names
        .get(&(gpu_of(resources), is_portable, TunedProduct::of(job, resources)?))
        .map(String::as_str)
}

/// The names of tilings, by product and GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tuning(BTreeMap<Key, String>);

impl Tuning {
    /// Where the file lies, if there is a cache folder.
    pub fn path() -> Option<PathBuf> {
        Some(DiskCache::current()?.folder().join(FILE_NAME))
    }

    /// The file's contents, which are empty if it is missing.
    pub fn read(path: &Path) -> Result<Self> {
        let refuse = |expected: &str, found: &dyn fmt::Display| {
            Error::invalid("tuning", expected, format!("{found} in {}", path.display()))
        };
        let mut bytes = Vec::new();
        let read = path.metadata().and_then(|metadata| {
            // Opening a pipe would block.
            if !metadata.is_file() {
                return Err(io::Error::other("something else"));
            }
            File::open(path)?.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes)
        });
        match read {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            Err(error) => return Err(refuse("a readable file", &error)),
            Ok(len) if len > MOST_BYTES => return Err(refuse("at most 8 MiB", &"more")),
            Ok(_) => {}
        }
        let text = str::from_utf8(&bytes).map_err(|error| refuse("UTF-8 text", &error))?;
        Self::parse(text).map_err(|(expected, line)| {
            refuse(&expected, &format_args!("something else on line {line}"))
        })
    }

    /// Fails with what was expected, and the number of the line.
    fn parse(text: &str) -> std::result::Result<Self, (String, usize)> {
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
        let mut lines = lines.filter(|(line, _)| !line.is_empty());
        if let Some((heading, number)) = lines.next()
            && heading.strip_prefix(HEADING).map(str::trim) != Some(VERSION)
        {
            return Err((format!("`{HEADING} {VERSION}`"), number));
        }
        let entry = |line: &str| {
            let [sms, l2, rate, op, m, n, k, tiling] =
                line.split_whitespace().take(9).collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let numbers = |[first, second, third]: [&str; 3]| {
                Some([first.parse().ok()?, second.parse().ok()?, third.parse().ok()?])
            };
            let (gpu, shape) = (numbers([sms, l2, rate])?, numbers([m, n, k])?);
            Some((Key { gpu, op: op.into(), shape }, tiling.to_owned()))
        };
        let entries = lines.map(|(line, number)| {
            entry(line).ok_or_else(|| ("`SMS L2_MIB GB_PER_S OP M N K TILING`".into(), number))
        });
        entries.collect::<std::result::Result<_, _>>().map(Self)
    }

    /// Notes the tiling for an `M` by `N` by `K` product, in place of any earlier one.
    pub fn insert(
        &mut self,
        device: &DeviceSpec,
        settings: &Settings,
        op: &str,
        shape: [u32; 3],
        tiling: impl fmt::Display,
    ) -> Result<()> {
        let resources = Resources::new(device, settings)?;
        let prefix = if resources.path == KernelPath::Portable { PORTABLE_PREFIX } else { "" };
        let key = Key { gpu: gpu_of(&resources), op: format!("{prefix}{op}"), shape };
        self.0.insert(key, tiling.to_string());
        Ok(())
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "{HEADING} {VERSION}")?;
        self.0.iter().try_for_each(
            |(Key { gpu: [sms, l2, rate], op, shape: [m, n, k] }, tiling)| {
                writeln!(formatter, "{sms} {l2} {rate} {op} {m} {n} {k} {tiling}")
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = "ferrogemm tuning 1\n\
                             78 60 4023 bf16 1 576 7168 64x8_split8_swapped\n\
                             132 50 3352 fp8 16 4096 7168 64x16_split2_swapped_compact\n";

    #[test]
    fn version_1_opens_whole_and_keeps_its_entries_beside_new_ones() {
        let mut tuning = Tuning::parse(VERSION_1).unwrap();
        assert_eq!(tuning.to_string(), VERSION_1);
        let h200 = DeviceSpec::named("h200").unwrap();
        for tiling in ["128x96", "128x128"] {
            tuning.insert(&h200, &Settings::default(), "wgrad", [4, 5, 6], tiling).unwrap();
        }
        assert_eq!(tuning.to_string(), format!("{VERSION_1}132 60 4814 wgrad 4 5 6 128x128\n"));
    }

    #[test]
    fn each_path_keeps_its_own_winner() {
        let (mut tuning, h100) = (Tuning::default(), DeviceSpec::named("h100").unwrap());
        for (portable, tiling) in [(false, "128x192"), (true, "128x256")] {
            let settings = Settings { portable, ..Settings::default() };
            tuning.insert(&h100, &settings, "bf16", [4, 5, 6], tiling).unwrap();
        }
        let entries = "132 50 3352 bf16 4 5 6 128x192\n132 50 3352 portable_bf16 4 5 6 128x256\n";
        assert_eq!(tuning.to_string(), format!("ferrogemm tuning 1\n{entries}"));
    }

    #[test]
    fn an_editor_may_change_the_spacing() {
        let edited = format!("\u{feff}\n{}", VERSION_1.replace('\n', " \r\n\r\n"));
        assert_eq!(Tuning::parse(&edited), Tuning::parse(VERSION_1));
    }

    #[test]
    fn faults_name_their_line() {
        let faults = [("tuning 1", "tuning 2", 1), (" 576", "", 2), (" 16 ", " -16 ", 3)];
        for (right, wrong, line) in faults {
            assert_eq!(Tuning::parse(&VERSION_1.replace(right, wrong)).unwrap_err().1, line);
        }
    }
}
