//! The tcgen05 instructions of whole warps: allocating tensor memory, loads, stores and fences.

use std::array::from_fn;

use super::tcgen05::{cluster_thread, cta_group, tensor_address};
use super::{Decoder, Op, Type, effect, whole_warp};
use crate::fault::{Result, ensure, fault};
use crate::machine::context::{Address, Context};
use crate::machine::wait::Wait;
use crate::machine::warp::Flow;
use crate::units::tcgen05::memory::{Access, TensorMemory, Use, split_address};

fn sync_aligned(d: &mut Decoder) -> Result<()> {
    d.one_of(&["sync"]).and(d.one_of(&["aligned"])).map(drop)
}

fn full_warp(run: impl Fn(&mut Context) -> Result<Flow> + Send + Sync + 'static) -> Result<Op> {
    whole_warp(move |context| {
        ensure!(context.active == u32::MAX, Undefined, "tcgen05 needs all 32 lanes of the warp");
        run(context)
    })
}

fn memory<'a>(context: &'a mut Context) -> &'a mut TensorMemory {
    &mut context.cluster.tcgen05.memories[context.warp.rank]
}

fn uniform_address(context: &Context, address: Address) -> Result<u64> {
    Ok(context.read_uniform(address.base)?.wrapping_add_signed(address.offset))
}

/// Runs `call`, then waits for the same in the peer of a pair, as the hardware may.
fn collective(
    cta_group: usize,
    call: impl Fn(&mut Context) -> Result<()> + Send + Sync + 'static,
) -> Result<Op> {
    full_warp(move |context| {
        if std::mem::take(&mut context.warp.is_resuming) {
            return Ok(Flow::Signal);
        }
        context.cluster.tcgen05.ranks(context.warp.rank, cta_group)?;
        context.check_pair_signals(cta_group)?;
        call(context)?;
        memory(context).collective_calls += 1;
        context.warp.is_resuming = true;
        let (rank, calls) = (context.warp.rank ^ (cta_group - 1), memory(context).collective_calls);
        Ok(Flow::Sleep(Wait::TensorMemoryPeer { rank, calls }))
    })
}

pub fn alloc(d: &mut Decoder) -> Result<Op> {
    sync_aligned(d).and(d.one_of(&["b32"]))?;
    let (cta_group, space) = (cta_group(d)?, d.space());
    let (result, count) = (d.address(space)?, d.source(Type::U32)?);
    collective(cta_group, move |context| {
        let (result, count) = (uniform_address(context, result)?, context.read_uniform(count)?);
        let is_own = context.shared_address(space, result)?.rank() == context.warp.rank;
        ensure!(is_own, Undefined, "tcgen05.alloc writes to another block's shared memory");
        let first = memory(context).allocate(count as usize)? as u32;
        context.store(space, result, 4, 0)?.copy_from_slice(&first.to_le_bytes());
        Ok(())
    })
}

pub fn dealloc(d: &mut Decoder) -> Result<Op> {
    sync_aligned(d).and(d.one_of(&["b32"]))?;
    let (first, count) = (d.source(Type::U32)?, d.source(Type::U32)?);
    collective(cta_group(d)?, move |context| {
        let (first, count) = (context.read_uniform(first)?, context.read_uniform(count)?);
        memory(context).free(first as usize..(first + count) as usize)
    })
}

pub fn relinquish(d: &mut Decoder) -> Result<Op> {
    sync_aligned(d)?;
    let cta_group = cta_group(d)?;
    full_warp(move |context| {
        context.cluster.tcgen05.ranks(context.warp.rank, cta_group)?;
        memory(context).has_relinquished = true;
        Ok(Flow::Next)
    })
}

/// How a warp's registers lie in tensor memory.
struct Fragment {
    lanes: usize,
    /// For each register and thread, its lane and column.
    places: Vec<[(usize, usize); 32]>,
    columns: usize,
}

impl Fragment {
    /// Takes the shape, and for `16x32bx2` the next operand.
    fn decode(d: &mut Decoder) -> Result<Self> {
        sync_aligned(d).and(d.one_of(&["b32"]))?;
        let shape = d.one_of(&["32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"])?;
        let repeats = d.modifier(|name| name.strip_prefix('x')?.parse::<usize>().ok());
        let registers = repeats.map(|repeats| match shape {
            "16x128b" => 2 * repeats,
            "16x256b" => 4 * repeats,
            _ => repeats,
        });
        let registers = registers
            .filter(|count| count.is_power_of_two() && *count <= 128)
            .ok_or_else(|| fault!(Unsupported, "`{}` lacks a valid count", d.name))?;
        let second_half = if shape == "16x32bx2" { d.immediate()? as usize } else { 0 };
        let place = |register: usize, thread: usize| match shape {
            "32x32b" => (thread, register),
            "16x64b" => (thread / 4 + thread % 2 * 8, 2 * register + thread / 2 % 2),
            "16x128b" => (thread / 4 + register % 2 * 8, register / 2 * 4 + thread % 4),
            "16x256b" => (
                thread / 4 + register / 2 % 2 * 8,
                register / 4 * 8 + thread % 4 * 2 + register % 2,
            ),
            _ => (thread % 16, register + thread / 16 * second_half),
        };
        let places = (0..registers).map(|register| from_fn(|thread| place(register, thread)));
        let (last_lane, last_column) = place(registers - 1, 31);
        Ok(Self { lanes: last_lane + 1, places: places.collect(), columns: last_column + 1 })
    }

    fn check_count(&self, registers: usize) -> Result<()> {
        let expected = self.places.len();
        ensure!(registers == expected, Unsupported, "expected {expected} registers");
        Ok(())
    }

    /// Starts the access, and returns its first lane and column.
    fn begin(&self, context: &mut Context, address: Address, what: Use) -> Result<(usize, usize)> {
        let (lane, column) = split_address(uniform_address(context, address)?);
        let quarter = context.warp.index % 4;
        ensure!(
            lane / 32 == quarter && lane % self.lanes == 0,
            OutOfBounds,
            "{} lanes of tensor memory from {lane}; this warp reaches the 32 from {}",
            self.lanes,
            32 * quarter
        );
        let access = Access {
            thread: cluster_thread(context, 0),
            what,
            lane_groups: ((1 << (self.lanes / 16)) - 1) << (lane / 16),
            columns: column..column + self.columns,
        };
        context.cluster.tcgen05.begin(context.warp.rank, access)?;
        Ok((lane, column))
    }
}

/// The registers may be used at once, as the ISA allows. The memory stays in use until the wait.
pub fn ld(d: &mut Decoder) -> Result<Op> {
    let (registers, address) = (d.destinations()?, tensor_address(d)?);
    let fragment = Fragment::decode(d)?;
    fragment.check_count(registers.len())?;
    full_warp(move |context| {
        let (lane, column) = fragment.begin(context, address, Use::Load)?;
        let cells = &context.cluster.tcgen05.memories[context.warp.rank].cells[column..];
        for (register, places) in registers.iter().zip(&fragment.places) {
            *context.warp.registers.row_mut(register.slot) =
                places.map(|(down, across)| cells[across][lane + down]);
        }
        Ok(Flow::Next)
    })
}

pub fn st(d: &mut Decoder) -> Result<Op> {
    let (address, fragment) = (tensor_address(d)?, Fragment::decode(d)?);
    let registers = d.sources(Type::U32)?;
    fragment.check_count(registers.len())?;
    full_warp(move |context| {
        let (lane, column) = fragment.begin(context, address, Use::Store)?;
        let cells = &mut context.cluster.tcgen05.memories[context.warp.rank].cells[column..];
        for (register, places) in registers.iter().zip(&fragment.places) {
            for (&(down, across), &value) in
                places.iter().zip(context.warp.registers.row(register.slot))
            {
                cells[across][lane + down] = value;
            }
        }
        Ok(Flow::Next)
    })
}

pub fn wait(d: &mut Decoder) -> Result<Op> {
    sync_aligned(d)?;
    let what = if d.name.ends_with("ld") { Use::Load } else { Use::Store };
    full_warp(move |context| {
        let warp = cluster_thread(context, 0) / 32;
        memory(context).wait(warp, what);
        Ok(Flow::Next)
    })
}

/// One lane's fence counts for its warp.
pub fn fence(d: &mut Decoder) -> Result<Op> {
    let is_before = d.name.ends_with("before_thread_sync");
    effect(move |context| {
        let (rank, warp) = (context.warp.rank, cluster_thread(context, 0) / 32);
        match is_before {
            true => context.cluster.tcgen05.fence_before_sync(rank, warp),
            false => context.cluster.tcgen05.fence_after_sync(warp),
        }
        Ok(())
    })
}
