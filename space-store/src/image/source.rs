//! Where an image comes from, as users write it.

use std::path::{Path, PathBuf};

use space_core::Result;

use super::tree::invalid;

#[derive(Debug, PartialEq)]
pub(super) enum Source {
    Empty,
    Tar(PathBuf),
    Layout(PathBuf, Option<String>),
    DockerArchive(PathBuf, Option<String>),
    Registry(String),
}

impl Source {
    pub(super) fn parse(text: &str) -> Result<Self> {
        // A path may have a colon of its own.
        let tagged = |rest: &str| match rest.split_once(':') {
            Some((path, tag)) if !Path::new(rest).exists() => (path.into(), Some(tag.to_owned())),
            _ => (PathBuf::from(rest), None),
        };
        Ok(match text.split_once(':') {
            Some(("tar", path)) => Self::Tar(path.into()),
            Some(("oci", rest)) => {
                let (path, tag) = tagged(rest);
                Self::Layout(path, tag)
            }
            Some(("docker-archive", rest)) => {
                let (path, tag) = tagged(rest);
                Self::DockerArchive(path, tag)
            }
            Some(("docker", rest)) if rest.starts_with("//") => Self::Registry(rest[2..].into()),
            _ if text == "scratch" => Self::Empty,
            _ if text.contains([':', '/']) && !text.starts_with(['/', '.', '~']) => {
                Self::Registry(text.into())
            }
            _ => {
                return Err(invalid("that is not an image").with_remedy(
                    "write NAME:TAG, docker://NAME, oci:DIR[:TAG], docker-archive:FILE or tar:FILE",
                ));
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Source::*, *};

    #[test]
    fn a_source_is_told_by_its_form() {
        for (text, source) in [
            ("python:3.12", Registry("python:3.12".into())),
            ("docker:27", Registry("docker:27".into())),
            ("docker://debian", Registry("debian".into())),
            ("localhost:5000/a/b", Registry("localhost:5000/a/b".into())),
            ("oci:out:a:b", Layout("out".into(), Some("a:b".into()))),
            ("docker-archive:saved.tar", DockerArchive("saved.tar".into(), None)),
            ("tar:a:b.tar", Tar("a:b.tar".into())),
        ] {
            assert_eq!(Source::parse(text).unwrap(), source);
        }
        assert!(
            ["", "debian", "./root.tar", "/root.tar"]
                .iter()
                .all(|text| Source::parse(text).is_err())
        );
    }
}
