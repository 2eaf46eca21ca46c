//! The instructions. Each is one function that consumes its modifiers and operands from a
//! [`Decoder`] and returns the closure that executes it. Whatever it leaves over is an error.

mod async_copy;
mod atomic;
mod barrier;
mod bits;
mod bulk_copy;
mod compare;
mod control;
mod convert;
mod decoder;
mod float;
mod integer;
mod load_store;
mod mbarrier;
mod mma;
mod movement;
mod symbols;
mod tcgen05;
mod tensor_memory;
mod types;
mod warp_wide;
mod wgmma;

pub use symbols::Symbols;
pub use types::Type;

use crate::fault::{Result, fault};
use crate::machine::context::Context;
use crate::machine::registers::{Slot, Source};
use crate::machine::warp::Flow;
use crate::ptx::Statement;
use decoder::Decoder;

pub type Op = Box<dyn Fn(&mut Context) -> Result<Flow> + Send + Sync>;
type Decode = fn(&mut Decoder) -> Result<Op>;

pub struct Instruction {
    pub guard: Option<Source>,
    pub execute: Op,
    /// The rows that must not belong to a wgmma in flight.
    pub reads: Vec<Slot>,
    pub writes: Vec<Slot>,
}

pub fn decode(statement: &Statement, symbols: &mut Symbols) -> Result<Instruction> {
    // The longest known prefix is the name, and the rest are modifiers.
    let opcode = statement.opcode;
    let ends = opcode.match_indices('.').map(|(at, _)| at).chain([opcode.len()]);
    let is_float = opcode.rsplit('.').next().and_then(Type::parse).is_some_and(Type::is_float);
    let (end, decode) = ends
        .rev()
        .find_map(|end| Some((end, look_up(&opcode[..end], is_float)?)))
        .ok_or_else(|| fault!(Unsupported, "unknown instruction `{opcode}`"))?;
    let mut decoder = Decoder::new(statement, end, symbols);
    let execute = decode(&mut decoder)?;
    decoder.finish(execute)
}

fn look_up(name: &str, is_float: bool) -> Option<Decode> {
    Some(match name {
        "add" | "sub" | "mul" | "fma" | "mad" if is_float => float::arithmetic,
        "min" | "max" if is_float => float::extremum,
        "abs" | "neg" if is_float => float::sign,
        "div" if is_float => float::divide,
        "copysign" => float::copysign,
        "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "tanh" => float::function,

        "add" | "sub" | "min" | "max" | "div" | "rem" => integer::binary,
        "mul" | "mad" => integer::multiply,
        "abs" | "neg" => integer::sign,
        "and" | "or" | "xor" | "shl" | "shr" => bits::binary,
        "not" | "brev" | "popc" | "clz" | "bfind" => bits::unary,
        "shf" => bits::shf,
        "bfe" => bits::bfe,
        "bfi" => bits::bfi,
        "prmt" => bits::prmt,
        "lop3" => bits::lop3,
        "setp" => compare::setp,
        "selp" => compare::selp,
        "cvt" => convert::cvt,

        "mov" => movement::mov,
        "cvta" => movement::cvta,
        "mapa" => movement::mapa,
        "ld" => load_store::ld,
        "st" => load_store::st,
        "st.async" => load_store::st_async,
        "ldmatrix" | "stmatrix" => load_store::matrix,
        "prefetch" => load_store::prefetch,
        "createpolicy" => load_store::createpolicy,
        "atom" | "red" => atomic::atom,

        "bra" => control::bra,
        "brx.idx" => control::brx,
        "ret" | "exit" => control::exit,
        "trap" => control::trap,
        "nanosleep" => control::nanosleep,
        "griddepcontrol" => control::griddepcontrol,
        "setmaxnreg" => control::setmaxnreg,

        "shfl.sync" => warp_wide::shfl,
        "vote.sync" => warp_wide::vote,
        "match.any.sync" => warp_wide::match_any,
        "redux.sync" => warp_wide::redux,
        "elect.sync" => warp_wide::elect,
        "bar.warp.sync" => warp_wide::sync,
        "activemask" => warp_wide::activemask,

        "bar" | "barrier" => barrier::named,
        "barrier.cluster.arrive" => barrier::cluster_arrive,
        "barrier.cluster.wait" => barrier::cluster_wait,
        "fence" | "membar" => barrier::fence,
        "fence.proxy.async" => barrier::fence_async_proxy,
        "fence.proxy.tensormap::generic" => barrier::fence_tensor_map,
        "mbarrier.init" => mbarrier::init,
        "mbarrier.inval" => mbarrier::inval,
        "mbarrier.arrive" => mbarrier::arrive,
        "mbarrier.expect_tx" => mbarrier::expect_tx,
        "mbarrier.try_wait.parity" => |d| mbarrier::wait(d, true),
        "mbarrier.test_wait.parity" => |d| mbarrier::wait(d, false),

        "cp.async.ca" | "cp.async.cg" => async_copy::copy,
        "cp.async.commit_group" => async_copy::commit_group,
        "cp.async.wait_group" | "cp.async.wait_all" => async_copy::wait,
        "cp.async.mbarrier.arrive" => async_copy::mbarrier_arrive,
        "cp.async.bulk" | "cp.reduce.async.bulk" => bulk_copy::copy,
        "cp.async.bulk.prefetch" => bulk_copy::prefetch,
        "cp.async.bulk.commit_group" => bulk_copy::commit_group,
        "cp.async.bulk.wait_group" => bulk_copy::wait_group,
        "tensormap.replace.tile" => bulk_copy::replace_in_map,

        "tcgen05.alloc" => tensor_memory::alloc,
        "tcgen05.dealloc" => tensor_memory::dealloc,
        "tcgen05.relinquish_alloc_permit" => tensor_memory::relinquish,
        "tcgen05.ld" => tensor_memory::ld,
        "tcgen05.st" => tensor_memory::st,
        "tcgen05.wait::ld" | "tcgen05.wait::st" => tensor_memory::wait,
        "tcgen05.fence::before_thread_sync" => tensor_memory::fence,
        "tcgen05.fence::after_thread_sync" => tensor_memory::fence,
        "tcgen05.mma" => tcgen05::mma,
        "tcgen05.cp" => tcgen05::copy,
        "tcgen05.commit" => tcgen05::commit,

        "mma.sync.aligned" => mma::mma,
        "wgmma.mma_async.sync.aligned" => wgmma::mma,
        "wgmma.fence.sync.aligned" => wgmma::fence,
        "wgmma.commit_group.sync.aligned" => wgmma::commit_group,
        "wgmma.wait_group.sync.aligned" => wgmma::wait_group,
        _ => return None,
    })
}

/// An instruction that changes state and moves on.
fn effect(run: impl Fn(&mut Context) -> Result<()> + Send + Sync + 'static) -> Result<Op> {
    Ok(Box::new(move |context| run(context).map(|()| Flow::Next)))
}

/// An instruction that the whole warp executes together, as `.aligned` demands.
fn whole_warp(run: impl Fn(&mut Context) -> Result<Flow> + Send + Sync + 'static) -> Result<Op> {
    Ok(Box::new(move |context| match context.gather(u32::MAX) {
        Some(sleep) => Ok(sleep),
        None if context.active == context.present => run(context),
        None => Err(fault!(Undefined, "only some lanes execute an instruction of the whole warp")),
    }))
}

/// An instruction that affects only speed, or an order that the simulator always keeps.
fn hint() -> Result<Op> {
    effect(|_| Ok(()))
}
