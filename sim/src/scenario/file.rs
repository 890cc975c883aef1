//! Reading and writing scenario files.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use toml::de::{DeTable, DeValue};

use super::limits::Mistake;
use super::{FORMAT, Scenario};

const LARGEST_FILE: u64 = 1 << 20;

/// The scenarios that come with the project, by name, in order.
pub fn named_scenarios() -> Result<Vec<(String, PathBuf)>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("scenarios");
    let mut named = Vec::new();
    for entry in fs::read_dir(&folder).with_context(|| folder.display().to_string())? {
        let path = entry?.path();
        if let Some(name) = path.file_stem()
            && path.extension().is_some_and(|ending| ending == "toml")
        {
            named.push((name.to_string_lossy().into_owned(), path));
        }
    }
    named.sort();
    Ok(named)
}

impl Scenario {
    /// Reads and validates a file.
    pub fn load(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            let mut start = File::open(path)?.take(LARGEST_FILE + 1);
            start.read_to_end(&mut bytes)?;
            ensure!(start.limit() > 0, "a scenario file may be 1 MiB at most");
            Self::parse(&encoding_rs::UTF_8.decode(&bytes).0)
        };
        read().with_context(|| path.display().to_string())
    }

    /// Parses and validates a file's text. An error names the line and the key.
    pub fn parse(text: &str) -> Result<Self> {
        let root = DeValue::Table(DeTable::parse(text)?.into_inner());
        // Before the rest, since a later format's new keys would read as typos.
        if let Some(DeValue::Integer(format)) = root.get("format").map(|value| value.get_ref())
            && !format
                .as_str()
                .parse()
                .is_ok_and(|n| (1..=FORMAT).contains(&n))
        {
            let problem = format!("is {format}, but this release reads formats up to {FORMAT}");
            return Err(locate(Mistake::new("format", problem), text, &root));
        }
        let scenario: Self = toml::from_str(text)?;
        match scenario.validate() {
            Ok(()) => Ok(scenario),
            Err(mistake) => Err(locate(mistake, text, &root)),
        }
    }

    /// The text of a file that parses back to this scenario.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("every part of a scenario has a TOML form")
    }
}

/// Adds the line of the mistake's key, or of its table if the key is missing.
fn locate(mistake: Mistake, text: &str, root: &DeValue<'_>) -> anyhow::Error {
    let (mut value, mut offset) = (root, 0);
    for step in mistake.path.split('.') {
        let inner = match step.parse::<usize>() {
            Ok(index) => value.get(index),
            Err(_) => value.get(step),
        };
        let Some(inner) = inner else { break };
        (value, offset) = (inner.get_ref(), inner.span().start);
    }
    let line = text[..offset].matches('\n').count() + 1;
    anyhow!("line {line}: {mistake}")
}
