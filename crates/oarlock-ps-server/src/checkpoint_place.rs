//! Where checkpoints are kept, as a user writes it.

use std::fmt;
use std::path::{Path, PathBuf};

use oarlock_base::settings::value;

/// Where a server keeps its checkpoints. Servers may share one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckpointPlace {
    /// It is made if need be.
    Folder(PathBuf),
    /// The `AWS_*` variables tell how to reach it.
    S3 {
        /// It must exist.
        bucket: String,
        /// Empty, or ending in a slash.
        prefix: String,
    },
}

impl CheckpointPlace {
    /// The error never repeats the text, in which a user may have put keys.
    pub fn parse(typed: &Path) -> Result<CheckpointPlace, String> {
        let path = value::folder(typed.into())?;
        let text = path.to_string_lossy();
        let is_scheme = |it: &str| it.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
        let Some((scheme, rest)) = text.trim().split_once(':').filter(|it| is_scheme(it.0)) else {
            return Ok(CheckpointPlace::Folder(path));
        };
        match (scheme.to_ascii_lowercase().as_str(), rest.strip_prefix("//")) {
            ("s3", Some(rest)) => parse_s3(rest).map_err(String::from),
            ("s3", None) => Err("write an S3 address as s3://BUCKET/PREFIX".into()),
            ("file", Some(rest)) if rest.starts_with('/') => Ok(Self::Folder(rest.into())),
            (_, Some(_)) => Err(format!(
                "{scheme}:// is not supported: give a folder, or s3://BUCKET/PREFIX. For another \
                 store that speaks S3, also set AWS_ENDPOINT_URL"
            )),
            (_, None) => Ok(CheckpointPlace::Folder(path)),
        }
    }
}

fn parse_s3(text: &str) -> Result<CheckpointPlace, &'static str> {
    let (bucket, prefix) = text.split_once('/').unwrap_or((text, ""));
    let folders = || prefix.split('/').filter(|it| !it.is_empty());
    if bucket.contains([':', '@']) {
        Err("an S3 address holds no keys, host or port: write s3://BUCKET/PREFIX, and set \
             AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL")
    } else if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    {
        Err("s3:// must be followed by a bucket's name, of letters, digits, dots and hyphens")
    } else if folders().any(|it| it == "." || it == ".." || it.contains(char::is_control)) {
        Err("an S3 prefix can't have \".\" or \"..\" as a folder, nor control characters")
    } else {
        let prefix = folders().flat_map(|it| [it, "/"]).collect();
        Ok(CheckpointPlace::S3 { bucket: bucket.into(), prefix })
    }
}

impl fmt::Display for CheckpointPlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            CheckpointPlace::Folder(path) => path.display().fmt(f),
            CheckpointPlace::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<String, String> {
        CheckpointPlace::parse(Path::new(text)).map(|place| place.to_string())
    }

    #[test]
    fn addresses_are_read_as_people_type_them() {
        for (typed, meant) in [
            ("s3://models", "s3://models/"),
            ("s3://models/", "s3://models/"),
            (" S3://models//my run/7/ \n", "s3://models/my run/7/"),
            ("'s3://models/a'", "s3://models/a/"),
            ("file:///mnt/saves", "/mnt/saves"),
            ("saves/12:30", "saves/12:30"),
            ("run:7", "run:7"),
        ] {
            assert_eq!(parse(typed).as_deref(), Ok(meant));
        }
        let home = std::env::home_dir().unwrap();
        assert_eq!(parse("~/saves").unwrap(), home.join("saves").display().to_string());
    }

    #[test]
    fn a_bad_address_is_refused_and_not_repeated() {
        for (typed, words) in [
            ("gs://models/hidden", "gs:// is not supported"),
            ("https://hidden.test/models", "AWS_ENDPOINT_URL"),
            ("s3:/hidden", "s3://BUCKET/PREFIX"),
            ("s3://", "a bucket's name"),
            ("s3://hidden models", "a bucket's name"),
            ("s3://key:hidden/er@models", "holds no keys"),
            ("s3://models/hidden/../b", "as a folder"),
            (" ", "empty"),
        ] {
            let error = parse(typed).unwrap_err();
            assert!(error.contains(words) && !error.contains("hidden"), "{typed}: {error}");
        }
    }
}
