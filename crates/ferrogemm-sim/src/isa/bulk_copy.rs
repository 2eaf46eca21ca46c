//! Bulk and tensor copies, and edits of tensor maps.

use super::{Decoder, Op, Type, effect, hint};
use crate::causality::Use;
use crate::fault::{Result, bail, ensure, fault};
use crate::machine::context::{Address, Context, Space};
use crate::machine::registers::{Source, lanes};
use crate::machine::warp::Flow;
use crate::memory::POISON;
use crate::number::Format;
use crate::units::tensor_map::TensorMap;
use crate::units::tma::{BulkStore, Transfer};

/// The global side of a copy.
enum Region {
    Linear { start: Address, bytes: Source },
    Tiled { map: Address, corner: Vec<Source> },
}

impl Region {
    /// The rank of a tensor copy, or zero for a linear one.
    fn rank(d: &mut Decoder) -> Result<usize> {
        if !d.flag("tensor") {
            return Ok(0);
        }
        d.flag("tile");
        Ok(usize::from(d.one_of(&["1d", "2d", "3d", "4d", "5d"])?.as_bytes()[0] - b'0'))
    }

    /// A linear copy's size is its next operand, which a store gives only after its source.
    fn decode(d: &mut Decoder, (address, corner): (Address, Vec<Source>)) -> Result<Self> {
        Ok(if corner.is_empty() {
            Self::Linear { start: address, bytes: d.source(Type::U32)? }
        } else {
            Self::Tiled { map: address, corner }
        })
    }

    fn transfer(
        &self,
        context: &Context,
        lane: usize,
        offset: usize,
    ) -> Result<(Transfer, Option<TensorMap>)> {
        context.check_prior_grid()?;
        match self {
            Self::Linear { start, bytes } => {
                let bytes = context.read(*bytes)[lane] as usize;
                Ok((Transfer::linear(context.addresses(*start)[lane], offset, bytes)?, None))
            }
            Self::Tiled { map, corner } => {
                let map = read_map(context, *map, lane)?;
                map.validate()?;
                map.check_size_flag()?;
                let corner: Vec<i64> =
                    corner.iter().map(|&axis| context.read(axis)[lane] as i64).collect();
                Ok((Transfer::tiled(&map, &corner, offset)?, Some(map)))
            }
        }
    }

    fn starts_before_tensor(&self, context: &Context, lane: usize) -> bool {
        matches!(self, Self::Tiled { corner, .. } if corner.iter().any(|&axis| (context.read(axis)[lane] as i64) < 0))
    }
}

fn read_map(context: &Context, map: Address, lane: usize) -> Result<TensorMap> {
    TensorMap::decode(context.load(
        map.space,
        context.addresses(map)[lane],
        TensorMap::BYTES,
        64,
        lane,
    )?)
}

pub fn copy(d: &mut Decoder) -> Result<Op> {
    let rank = Region::rank(d)?;
    match (d.space(), d.space()) {
        (space @ (Space::Shared | Space::ClusterShared), Space::Global)
            if d.name == "cp.async.bulk" =>
        {
            load(d, rank, space)
        }
        (Space::Global, Space::Shared) => store(d, rank),
        (to, from) => bail!(Unsupported, "`{}` from {from:?} to {to:?}", d.name),
    }
}

/// The target is poison from the moment of issue, and the data lands when the scheduler chooses.
fn load(d: &mut Decoder, rank: usize, space: Space) -> Result<Op> {
    d.one_of(&["mbarrier::complete_tx::bytes"])?;
    let (target, source) = (d.address(space)?, d.tensor_address(Space::Generic, rank)?);
    let (region, barrier) = (Region::decode(d, source)?, d.address(space)?);
    let multicast = d.flag("multicast::cluster").then(|| d.source(Type::U16)).transpose()?;
    d.cache_hints()?;
    effect(move |context| {
        for lane in context.lanes() {
            let target = context.shared_address(space, context.addresses(target)[lane])?;
            let barrier = context.shared_address(space, context.addresses(barrier)[lane])?;
            ensure!(
                target.rank() == barrier.rank(),
                Undefined,
                "the mbarrier is not in the target's block"
            );
            let receivers: Vec<usize> = match multicast {
                Some(mask) => lanes(context.read(mask)[lane] as u32).collect(),
                None => vec![target.rank()],
            };
            let transfer = std::rc::Rc::new(region.transfer(context, lane, target.offset())?.0);
            for receiver in receivers {
                let barrier = barrier.in_block(receiver);
                context.check_initialised(barrier)?;
                let shared = context.cluster.shared_mut(receiver)?;
                transfer
                    .offsets
                    .iter()
                    .try_for_each(|&offset| shared.write_chunk(offset, &[POISON; 16]))?;
                context.track_async(receiver, &transfer.offsets, Use::Write)?;
                let transfer = transfer.clone();
                context.defer(move |cluster, global| {
                    let shared = cluster.shared_mut(receiver)?;
                    for (&offset, chunk) in transfer.offsets.iter().zip(&transfer.read(global)?) {
                        shared.write_chunk(offset, chunk)?;
                    }
                    cluster.update_mbarrier(barrier, 0, -(transfer.bytes() as i64))
                });
            }
        }
        Ok(())
    })
}

fn store(d: &mut Decoder, rank: usize) -> Result<Op> {
    d.one_of(&["bulk_group"])?;
    let adds = d.name == "cp.reduce.async.bulk";
    let mut linear_format = None;
    if adds {
        d.one_of(&["add"])?;
        if rank == 0 {
            d.flag("noftz");
            linear_format = Some(d.float_type()?.0);
        }
    }
    let (target, source) = (d.tensor_address(Space::Generic, rank)?, d.address(Space::Shared)?);
    let region = Region::decode(d, target)?;
    d.cache_hints()?;
    effect(move |context| {
        for lane in context.lanes() {
            ensure!(
                !region.starts_before_tensor(context, lane),
                Undefined,
                "a tensor store at a negative coordinate"
            );
            let offset =
                context.shared_address(Space::Shared, context.addresses(source)[lane])?.offset();
            let (transfer, map) = region.transfer(context, lane, offset)?;
            let add_as = match map.filter(|_| adds).map(|map| map.data_type) {
                None => linear_format,
                Some(6) => Some(Format::F16),
                Some(7) => Some(Format::F32),
                Some(9) => Some(Format::Bf16),
                Some(other) => bail!(Unsupported, "a reduction of tensor map data type {other}"),
            };
            context.track_async(context.warp.rank, &transfer.offsets, Use::Read)?;
            let thread = context.thread(lane);
            let block = &mut context.cluster.blocks[context.warp.rank];
            let store = BulkStore::issue(transfer, add_as, &block.shared, context.global)?;
            block.bulk_stores.entry(thread).or_default().push(store);
        }
        Ok(())
    })
}

pub fn prefetch(d: &mut Decoder) -> Result<Op> {
    let rank = Region::rank(d)?;
    d.one_of(&["L2"])?;
    d.one_of(&["global"])?;
    let source = d.tensor_address(Space::Generic, rank)?;
    Region::decode(d, source)?;
    d.cache_hints()?;
    hint()
}

pub fn commit_group(_: &mut Decoder) -> Result<Op> {
    effect(|context| {
        for lane in context.lanes() {
            let thread = context.thread(lane);
            context.block().bulk_stores.entry(thread).or_default().commit();
        }
        Ok(())
    })
}

pub fn wait_group(d: &mut Decoder) -> Result<Op> {
    let (only_reads, groups) = (d.flag("read"), d.immediate()? as u64);
    Ok(Box::new(move |context| {
        for lane in context.lanes() {
            let thread = context.thread(lane);
            let block = &mut context.cluster.blocks[context.warp.rank];
            let Some(queue) = block.bulk_stores.get_mut(&thread) else { continue };
            let due = queue.due(groups);
            queue.iter_mut().take(due).try_for_each(|store| store.finish_reading(&block.shared))?;
            if !only_reads {
                queue.take(due).try_for_each(|store| store.write(context.global))?;
            }
        }
        Ok(Flow::Next)
    }))
}

pub fn replace_in_map(d: &mut Decoder) -> Result<Op> {
    let name = d.one_of(&["global_address", "global_dim", "global_stride"])?;
    let field: fn(&mut TensorMap) -> &mut [u64] = match name {
        "global_address" => |map| std::slice::from_mut(&mut map.address),
        "global_dim" => |map| &mut map.sizes,
        _ => |map| &mut map.strides,
    };
    d.one_of(&["b1024"])?;
    let (space, ty) = (d.space(), d.ty()?);
    let address = d.address(space)?;
    let axis = if name == "global_address" { 0 } else { d.immediate()? as usize };
    let value = d.source(ty)?;
    effect(move |context| {
        for lane in context.lanes() {
            let mut map = read_map(context, address, lane)?;
            let place = field(&mut map)
                .get_mut(axis)
                .ok_or_else(|| fault!(Undefined, "a map has no axis {axis}"))?;
            *place = context.read(value)[lane];
            let start = context.addresses(address)[lane];
            for (at, half) in (start..).step_by(64).zip(map.encode().chunks(64)) {
                context.store(space, at, 64, lane)?.copy_from_slice(half);
            }
        }
        Ok(())
    })
}
