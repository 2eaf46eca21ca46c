//! Comparison and selection.

use std::array::from_fn;
use std::cmp::Ordering;

use super::{Decoder, Op, Type, effect};
use crate::fault::{Result, ensure, fault};

const LESS: u64 = 1;
const EQUAL: u64 = 2;
const GREATER: u64 = 4;
const UNORDERED: u64 = 8;

/// The outcomes for which a comparison holds.
fn outcomes(name: &str) -> Option<u64> {
    Some(match name {
        "eq" => EQUAL,
        "ne" => LESS | GREATER,
        "lt" | "lo" => LESS,
        "le" | "ls" => LESS | EQUAL,
        "gt" | "hi" => GREATER,
        "ge" | "hs" => GREATER | EQUAL,
        "num" => LESS | EQUAL | GREATER,
        "nan" => UNORDERED,
        _ => outcomes(name.strip_suffix('u')?)? | UNORDERED,
    })
}

fn outcome(ordering: Option<Ordering>) -> u64 {
    match ordering {
        Some(Ordering::Less) => LESS,
        Some(Ordering::Equal) => EQUAL,
        Some(Ordering::Greater) => GREATER,
        None => UNORDERED,
    }
}

pub fn setp(d: &mut Decoder) -> Result<Op> {
    let accepted = d.modifier(outcomes).ok_or_else(|| fault!(Unsupported, "unknown comparison"))?;
    // Bit n says whether the result is true when n of the two inputs are.
    let truth: u64 = match d.any_of(&["and", "or", "xor"]) {
        Some("or") => 0b110,
        Some("xor") => 0b010,
        _ => 0b100,
    };
    let flush = d.flag("ftz");
    let ty = d.ty()?;
    ensure!(!matches!(ty, Type::Float(_, 2)), Unsupported, "a packed comparison");
    let (result, complement) = d.destination_pair()?;
    let sources = [d.source(ty)?, d.source(ty)?, d.source_or(Type::Predicate, 1)?];
    effect(move |context| {
        let [a, b, other] = sources.map(|source| context.read(source));
        let found: [u64; 32] = match ty {
            Type::Float(format, _) => {
                let value = |code| {
                    if flush { format.flush(format.decode(code)) } else { format.decode(code) }
                };
                from_fn(|lane| outcome(value(a[lane]).partial_cmp(&value(b[lane]))))
            }
            _ => from_fn(|lane| outcome(Some(ty.integer(a[lane]).cmp(&ty.integer(b[lane]))))),
        };
        let combined = |accepted: u64| {
            from_fn(|lane| (truth >> (u64::from(found[lane] & accepted != 0) + other[lane])) & 1)
        };
        context.write(result, &combined(accepted));
        if let Some(complement) = complement {
            context.write(complement, &combined(!accepted));
        }
        Ok(())
    })
}

pub fn selp(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    d.lanewise([ty, ty, Type::Predicate], |[a, b, first]| if first == 1 { a } else { b })
}
