//! The kernel of RoPE and appends.

use super::job::{Part, RopeJob, Rotation};
use crate::cuda::driver::Launch;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::divisor::Divisor;
use crate::kernel::page_list::IndexRow;
use crate::kernel::source::{Constants, Source};
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, WARP_SIZE, has_vectors};
use crate::tensor::{Matrices, check};
use crate::{DType, Error, Result, Settings};

const THREADS: u32 = 128;
/// Neighbouring values of a head that one thread holds together.
const CHUNK: usize = 8;
/// The blocks of later tokens seldom start before the previous kernel ends, so guessing would only delay them.
const EARLY_TOKENS: u32 = 256;
/// About what a GPU holds at once. Beyond that, a warp takes several rounds of heads with the same angles.
const WAVE_WARPS: usize = 2048;
const MOST_ROUNDS: usize = 4;

kernel_struct! {
    pub(crate) struct PartView {
        source: Strided,
        weight: Strided,
        target: Strided,
        slot_bytes: u64,
        scales: u64,
        scale_slot_bytes: u64,
        heads: u32,
        /// Among a token's warps.
        first_warp: u32,
        power_of_two: u32,
        eps: f32,
        inverse_scale: f32,
    }
}

kernel_struct! {
    pub(crate) struct Parameters {
        query: PartView,
        key: PartView,
        value: PartView,
        table: Strided,
        positions: IndexRow,
        slots: IndexRow,
        page_size: Divisor,
        warps_per_token: Divisor,
        tokens: u32,
        early_tokens: u32,
        rounds: u32,
        table_rows: u32,
        slot_count: u32,
        offset: f32,
    }
}

/// What a kernel knows of the query, the key or the value. One that the call lacks has a size of zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct PartKind {
    size: usize,
    rotary_size: usize,
    weight: Option<DType>,
    /// Only for a cache.
    stored: Option<DType>,
    /// Their type, and the values that share one.
    scales: Option<(DType, usize)>,
}

impl PartKind {
    fn of(part: &Part, rotation: Option<&Rotation>) -> Self {
        Self {
            size: part.size(),
            rotary_size: rotation.filter(|_| part.rotates).map_or(0, |rotation| rotation.size),
            weight: part.norm.map(|norm| norm.weight.dtype),
            stored: part.target.slot_bytes.map(|_| part.target.heads.dtype),
            scales: part.target.scales.map(|scales| (scales.dtype, scales.block)),
        }
    }

    /// The threads of a head, the chunks of it that each holds, and the heads that each takes.
    fn sharing(&self) -> [usize; 3] {
        let chunks = self.size.div_ceil(CHUNK);
        let lanes = chunks.next_power_of_two().min(WARP_SIZE as usize);
        let held = chunks.div_ceil(lanes);
        [lanes, held, if held > 1 || self.scales.is_some() { 1 } else { 2 }]
    }

    /// Those that one warp would take for so many heads.
    fn rounds(&self, heads: usize) -> usize {
        let [lanes, _, heads_per_thread] = self.sharing();
        heads.div_ceil(WARP_SIZE as usize / lanes * heads_per_thread)
    }

    fn declare(&self, source: Source, name: &str, input: DType) -> Source {
        let [lanes, held, heads] = self.sharing();
        let stored = self.stored.unwrap_or(input);
        let types = [
            ("Weight", self.weight.or(Some(input))),
            ("Stored", Some(stored)),
            // Kernels move every type of one byte as E4M3.
            ("Element", Some(if stored.size() == 1 { DType::E4M3 } else { stored })),
            ("Scale", self.scales.map(|scales| scales.0)),
        ];
        let constants: &Constants<'_> = &[
            ("SIZE", &self.size),
            ("ROTARY_SIZE", &self.rotary_size),
            ("LANES", &lanes),
            ("HELD", &held),
            ("HEADS", &heads),
            ("HAS_NORM", &self.weight.is_some()),
            ("IS_CACHED", &self.stored.is_some()),
            ("BLOCK", &self.scales.map_or(0, |scales| scales.1)),
        ];
        source.config(name, &types, constants, "")
    }
}

/// A kernel of `rope/rope.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RopeKernel {
    input: DType,
    angle: DType,
    parts: [PartKind; 3],
    interleaved: bool,
    rotates_last: bool,
    /// Whether every chunk is one aligned access, and lies within one half of the values that turn.
    vectors: bool,
}

impl KernelSpec for RopeKernel {
    fn name(&self) -> String {
        let [query, key, _] = self.parts;
        let rope = if query.size > 0 { "_rope" } else { "" };
        let append = key.stored.map_or(String::new(), |stored| format!("_append_{stored}"));
        format!("ferrogemm{rope}{append}_{}_{}", self.input, key.size)
    }

    fn source(&self) -> String {
        let types = [("Input", Some(self.input)), ("Angle", Some(self.angle))];
        let constants: &Constants<'_> = &[
            ("THREADS", &THREADS),
            ("INTERLEAVED", &self.interleaved),
            ("ROTATES_LAST", &self.rotates_last),
            ("VECTORS", &self.vectors),
        ];
        let mut source =
            Source::new().declare::<Parameters>().config("Config", &types, constants, "");
        for (part, name) in self.parts.iter().zip(["Query", "Key", "Value"]) {
            source = part.declare(source, name, self.input);
        }
        source.include("rope/rope").finish(
            &self.name(),
            THREADS,
            1,
            "rope<Config, Query, Key, Value>",
        )
    }
}

fn moves_vectors(part: &Part) -> bool {
    let (size, target) = (part.size(), part.target.heads);
    let per_element = target.dtype.values_per_element();
    let slots = Matrices {
        row_stride: part.target.slot_bytes.unwrap_or(0) / target.dtype.size(),
        ..target
    };
    has_vectors(&part.source.values, size, CHUNK)
        && part.norm.is_none_or(|norm| has_vectors(&norm.weight, size, CHUNK))
        && [target, slots].iter().all(|it| has_vectors(it, size / per_element, CHUNK / per_element))
}

fn reads_vectors(rotation: &Rotation) -> bool {
    let angles_per_chunk = if rotation.interleaved { CHUNK / 2 } else { CHUNK };
    has_vectors(&rotation.table, rotation.size / 2, angles_per_chunk)
}

fn view(part: &Part) -> PartView {
    let Part { source, norm, target, .. } = part;
    PartView {
        source: source.values.into(),
        weight: norm.map(|norm| norm.weight.into()).unwrap_or_default(),
        target: target.heads.into(),
        slot_bytes: target.slot_bytes.unwrap_or(0) as u64,
        scales: target.scales.map_or(0, |scales| scales.address),
        scale_slot_bytes: target.scales.map_or(0, |scales| scales.slot_bytes as u64),
        heads: part.heads() as u32,
        first_warp: 0,
        power_of_two: target.scales.is_some_and(|scales| scales.power_of_two).into(),
        eps: norm.map_or(0.0, |norm| norm.eps),
        inverse_scale: target.inverse_scale,
    }
}

pub(super) fn plan(
    job: &RopeJob,
    settings: Settings,
) -> Result<KernelCall<RopeKernel, Parameters>> {
    let rotation = job.rotation.as_ref();
    let parts = job.parts.each_ref().map(Option::as_ref);
    let kernel = RopeKernel {
        input: job.dtype,
        angle: rotation.map_or(job.dtype, |rotation| rotation.table.dtype),
        parts: parts.map(|part| part.map(|part| PartKind::of(part, rotation)).unwrap_or_default()),
        interleaved: rotation.is_some_and(|rotation| rotation.interleaved),
        rotates_last: rotation.is_some_and(|rotation| rotation.is_last),
        vectors: parts.into_iter().flatten().all(moves_vectors)
            && rotation.is_none_or(reads_vectors),
    };
    let mut views = parts.map(|part| part.map(view).unwrap_or_default());
    let needed = [0, 1, 2].map(|part| kernel.parts[part].rounds(views[part].heads as usize));
    let all_rounds = job.tokens.saturating_mul(needed.iter().sum());
    let (rounds, mut warps) = (all_rounds.div_ceil(WAVE_WARPS).min(MOST_ROUNDS), 0);
    for (view, needed) in views.iter_mut().zip(needed) {
        view.first_warp = warps as u32;
        warps += needed.div_ceil(rounds);
    }
    let tasks = job.tokens.saturating_mul(warps);
    if tasks > check::MAX_AXIS {
        return Err(Error::Unsupported(format!(
            "{} tokens have too many heads to launch",
            job.tokens
        )));
    }
    let [query, key, value] = views;
    Ok(KernelCall {
        kernel,
        launch: Launch::new((tasks as u32).div_ceil(THREADS / WARP_SIZE), THREADS, settings),
        parameters: Parameters {
            query,
            key,
            value,
            table: rotation.map(|rotation| rotation.table.into()).unwrap_or_default(),
            positions: rotation.map(|rotation| rotation.positions).into(),
            slots: job.slots.map(|slots| slots.indices).into(),
            page_size: job.slots.map_or(1, |slots| slots.page_size).into(),
            warps_per_token: warps.into(),
            tokens: job.tokens as u32,
            early_tokens: EARLY_TOKENS,
            rounds: rounds as u32,
            table_rows: rotation.map_or(0, |rotation| rotation.table_rows as u32),
            slot_count: job.slots.map_or(0, |slots| slots.count as u32),
            offset: job.norm_offset,
        },
    })
}
