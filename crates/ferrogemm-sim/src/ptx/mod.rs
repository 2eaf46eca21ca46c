//! PTX text to a syntax tree. Nothing here knows what an instruction means.

mod lexer;
mod parser;
mod syntax;

pub use parser::parse;
pub use syntax::*;
