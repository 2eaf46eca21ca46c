//! The public interface of release 0.1.0. The compiler does most of the checking: if this file
//! stops compiling, so does somebody's program. Add to it, but change nothing.

#![expect(dead_code, reason = "most functions here only have to compile")]

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use ferrogemm_checkpoint::{
    Checkpoint, Conversion, Entry, Error, Pattern, Result, Scales, Summary,
};

/// Each expression must have the type beside it.
macro_rules! typed {
    ($($item:expr => $type:ty;)*) => { $(let _: $type = $item;)* };
}

fn reading<P: AsRef<Path>>(checkpoint: &Checkpoint) {
    typed! {
        Checkpoint::open => fn(P) -> Result<Checkpoint>;
        Checkpoint::from_files => fn(&[PathBuf]) -> Result<Checkpoint>;
        checkpoint.entries().next() => Option<&Entry>;
        Checkpoint::get => for<'a> fn(&'a Checkpoint, &str) -> Option<&'a Entry>;

        Entry::name => fn(&Entry) -> &str;
        Entry::path => fn(&Entry) -> &Path;
        Entry::dtype => fn(&Entry) -> &'static str;
        Entry::shape => fn(&Entry) -> &[usize];
        Entry::bytes => fn(&Entry) -> usize;
        Entry::scales => fn(&Entry) -> Option<&Scales>;
        Entry::read_into => fn(&Entry, &mut [u8]) -> Result<()>;

        Scales::stored_name => fn(&Scales) -> &str;
        Scales::shape => fn(&Scales) -> &[usize];
        Scales::read => fn(&Scales) -> Result<Vec<f32>>;
    }
}

fn converting<'a, Advance: FnMut(u64)>(_: &'a ()) {
    typed! {
        Conversion::new => fn(&'a Checkpoint, &[Pattern]) -> Result<Conversion<'a>>;
        Conversion::source_bytes => fn(&Conversion<'a>) -> u64;
        Conversion::write => fn(&Conversion<'a>, &Path, Advance) -> Result<Summary>;
        Pattern::from_str => fn(&str) -> std::result::Result<Pattern, String>;
        Pattern::matches => fn(&Pattern, &str) -> bool;
    }
}

fn fields(summary: Summary, error: Error) {
    typed! {
        [summary.quantized, summary.rounded_again, summary.with_partial_blocks] => [usize; 3];
        summary.has_conv1d => bool;
        summary.kept => BTreeMap<&'static str, usize>;
        summary.not_copied => Vec<PathBuf>;
        summary.bytes => u64;

        error.path => PathBuf;
        error.tensor => Option<String>;
        error.problem => String;
        Result::<u8>::Ok(0) => std::result::Result<u8, Error>;
    }
}

fn traits() {
    fn shared<T: Send + Sync + Unpin>() {}
    fn plain<T: Clone + Debug + Send + Sync + Unpin + 'static>() {}
    fn displayed<T: Display>() {}
    fn error<T: std::error::Error>() {}

    let _ = (plain::<Checkpoint>, plain::<Entry>, plain::<Scales>, shared::<Conversion>);
    let _ = (plain::<Summary>, <Summary as Default>::default);
    let _ = (plain::<Pattern>, displayed::<Pattern>, plain::<Error>, error::<Error>);
}

#[test]
fn patterns_keep_their_meaning() {
    let module = "model.layers.1.mlp.up_proj";
    for (text, picks) in [
        ("mlp", true),
        ("layers.?", true),
        ("*_proj", true),
        ("re:model", true),
        ("up", false),
        ("re:layers", false),
    ] {
        let pattern: Pattern = text.parse().unwrap();
        assert_eq!((pattern.matches(module), pattern.to_string()), (picks, text.into()));
    }
}
