//! The tcgen05 instructions that one thread issues: products, copies and their commit.

use super::{Decoder, Op, Type, effect};
use crate::causality::{self, BarrierName, Scope, Semantics};
use crate::fault::{Result, bail, ensure};
use crate::machine::context::{Address, Context, Space};
use crate::machine::registers::lanes;
use crate::ptx::Operand;
use crate::units::matrix_layout::MatrixLayout;
use crate::units::tcgen05::descriptor::{Descriptor, Kind};
use crate::units::tcgen05::memory::{Access, Use, split_address};
use crate::units::tcgen05::product::{Operands, Product};
use crate::units::tcgen05::{SharedRead, Tcgen05, Work};

pub fn cta_group(d: &mut Decoder) -> Result<usize> {
    Ok(if d.one_of(&["cta_group::1", "cta_group::2"])? == "cta_group::1" { 1 } else { 2 })
}

/// An address in tensor memory has 32 bits, as one in shared memory does.
pub fn tensor_address(d: &mut Decoder) -> Result<Address> {
    d.address(Space::Shared)
}

/// A lane's index in its cluster.
pub fn cluster_thread(context: &Context, lane: usize) -> usize {
    32 * context.warp.rank * context.launch.warps_per_block() + context.thread(lane)
}

/// How many scales each row has in one instruction.
fn scale_count(d: &mut Decoder, kind: Kind) -> Result<usize> {
    if !kind.is_scaled() {
        return Ok(0);
    }
    d.one_of(&["block_scale"])?;
    let size = d.any_of(&["scale_vec::1X", "scale_vec::2X", "scale_vec::4X", "block16", "block32"]);
    Ok(match (kind, size) {
        (Kind::Mxf8f6f4, None | Some("scale_vec::1X" | "block32")) => 1,
        (Kind::Mxf4, None) | (Kind::Mxf4 | Kind::Mxf4nvf4, Some("scale_vec::2X" | "block32")) => 2,
        (Kind::Mxf4nvf4, Some("scale_vec::4X" | "block16")) => 4,
        _ => bail!(Unsupported, "scales of {size:?} in a tcgen05.mma of kind {kind:?}"),
    })
}

pub fn mma(d: &mut Decoder) -> Result<Op> {
    let Some(kind) = d.modifier(Kind::parse) else {
        bail!(Unsupported, "`{}` lacks a known kind", d.name);
    };
    let (cta_group, scale_count) = (cta_group(d)?, scale_count(d, kind)?);
    let accumulator = tensor_address(d)?;
    let a_is_shared = !matches!(d.peek(0), Some(Operand::Address { .. }));
    ensure!(a_is_shared, Unsupported, "a tcgen05.mma with A in tensor memory");
    let (matrices, shape) = ([d.source(Type::U64)?, d.source(Type::U64)?], d.source(Type::U32)?);
    let scales = match kind.is_scaled() {
        true => Some([tensor_address(d)?, tensor_address(d)?]),
        false => None,
    };
    let accumulate = d.source(Type::Predicate)?;
    effect(move |context| {
        for lane in context.lanes() {
            let value = |source| context.read(source)[lane];
            let address = |address| context.addresses(address)[lane];
            let shape = Descriptor::new(value(shape) as u32, kind, scale_count, cta_group)?;
            let operands = Operands {
                accumulator: address(accumulator),
                matrices: matrices.map(value),
                scales: scales.map_or([0; 2], |scales| scales.map(address)),
                accumulate: value(accumulate) == 1,
            };
            let ranks = context.cluster.tcgen05.ranks(context.warp.rank, cta_group)?;
            let product = Box::new(Product::issue(context.cluster, ranks, shape, operands)?);
            context.check_pair_signals(cta_group)?;
            for read in product.reads() {
                context.track_async(read.rank, &read.offsets, causality::Use::Read)?;
            }
            let thread = cluster_thread(context, lane);
            let accesses = product.accesses(thread);
            context.cluster.tcgen05.issue(thread, Work::Product(product), accesses)?;
        }
        Ok(())
    })
}

/// Each block of a pair copies from its own shared memory.
pub fn copy(d: &mut Decoder) -> Result<Op> {
    let cta_group = cta_group(d)?;
    let (rows, chunks) = match d.one_of(&["128x256b", "128x128b", "32x128b"])? {
        "128x256b" => (128, 2),
        "128x128b" => (128, 1),
        _ => d.one_of(&["warpx4"]).map(|_| (32, 1))?,
    };
    let (target, matrix) = (tensor_address(d)?, d.source(Type::U64)?);
    effect(move |context| {
        for lane in context.lanes() {
            let (first_lane, column) = split_address(context.addresses(target)[lane]);
            ensure!(first_lane == 0, Misaligned, "a tcgen05.cp to lane {first_lane}");
            let layout = MatrixLayout::of_tcgen05(context.read(matrix)[lane])?;
            let (thread, columns) = (cluster_thread(context, lane), column..column + 4 * chunks);
            let access = Access { thread, what: Use::Copy, lane_groups: u8::MAX, columns };
            for rank in context.cluster.tcgen05.ranks(context.warp.rank, cta_group)? {
                let shared = context.cluster.shared(rank)?;
                let source = SharedRead::start(rank, shared, layout.k_major(0..rows, chunks))?;
                context.check_pair_signals(cta_group)?;
                context.track_async(rank, &source.offsets, causality::Use::Read)?;
                let work = Work::Copy { source, rows, column };
                context.cluster.tcgen05.issue(thread, work, vec![(rank, access.clone())])?;
            }
        }
        Ok(())
    })
}

/// The thread's earlier work completes, and the arrival happens, when the scheduler chooses.
pub fn commit(d: &mut Decoder) -> Result<Op> {
    d.one_of(&["mbarrier::arrive::one"]).and(d.one_of(&["b64"]))?;
    let (cta_group, space) = (cta_group(d)?, d.space());
    let barrier = d.address(space)?;
    let multicast = d.flag("multicast::cluster").then(|| d.source(Type::U16)).transpose()?;
    effect(move |context| {
        context.cluster.tcgen05.ranks(context.warp.rank, cta_group)?;
        for lane in context.lanes() {
            let barrier = context.shared_address(space, context.addresses(barrier)[lane])?;
            let mask =
                multicast.map_or(1 << barrier.rank(), |mask| context.read(mask)[lane] as u32);
            let barriers: Vec<_> = lanes(mask).map(|rank| barrier.in_block(rank)).collect();
            let site = context.site();
            for &barrier in &barriers {
                context.check_initialised(barrier)?;
                // The arrival follows the thread's earlier instructions, but releases none to a peer.
                if barrier.rank() == context.warp.rank {
                    let semantics = Semantics { is_relaxed: false, scope: Scope::Block };
                    context.cluster.causality.arrive(
                        site,
                        BarrierName::Mbarrier(barrier),
                        semantics,
                    );
                }
            }
            let thread = cluster_thread(context, lane);
            context.cluster.tcgen05.issue(thread, Work::Commit(barriers), Vec::new())?;
            context.defer(move |cluster, _| Tcgen05::complete_oldest_commit(cluster, thread));
        }
        Ok(())
    })
}
