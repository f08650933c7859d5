//! Layers over a few names, with links and whiteouts. The image must be what a plain model makes of
//! them, as long as no path leads through anything but directories.
#![no_main]
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;

use arbitrary::Arbitrary;
use space_fuzz::{Entry, import, lay_out, scratch};
use tar::EntryType;

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Place(u8);

impl Place {
    fn names(self) -> Vec<Vec<u8>> {
        let name = |level: u8| {
            let name = usize::from(self.0 >> (2 + 2 * level) & 3);
            ["a".into(), "b".into(), "-".into(), "long".repeat(60)][name].clone().into_bytes()
        };
        (0..=(self.0 & 3).min(2)).map(name).collect()
    }
}

#[derive(Arbitrary, Debug)]
enum Change {
    Directory,
    File(u8, u16),
    Symlink(Place, bool),
    Link(Place),
    Fifo,
    WhiteOut,
    Opaque,
}

fn text(names: &[Vec<u8>]) -> String {
    String::from_utf8(names.join(&b'/')).unwrap()
}

/// Each entry, with the last layer that named it or something below it.
type Model = BTreeMap<Vec<Vec<u8>>, (Entry, usize)>;

/// Makes the directories above `path`, unless something else is in the way.
fn reach(model: &mut Model, path: &[Vec<u8>], layer: usize) -> Option<()> {
    (1..path.len()).try_for_each(|depth| {
        let above = model.entry(path[..depth].into()).or_insert((Entry::Directory, layer));
        above.1 = layer;
        (above.0 == Entry::Directory).then_some(())
    })
}

fn apply(model: &mut Model, place: Place, change: &Change, layer: usize) -> Option<()> {
    let path = place.names();
    let entry = match *change {
        Change::WhiteOut | Change::Opaque => {
            let spared = usize::from(matches!(change, Change::Opaque));
            reach(model, &[&path[..], &[Vec::new()][..spared]].concat(), layer)?;
            model.retain(|at, (_, touched)| *touched == layer || !at.starts_with(&path));
            return Some(());
        }
        Change::Directory => Entry::Directory,
        Change::File(byte, length) => Entry::File(vec![byte; usize::from(length) % 9000]),
        Change::Symlink(to, is_absolute) => Entry::Symlink(target(to, is_absolute).into()),
        Change::Link(to) => {
            reach(model, &to.names(), layer)?;
            model.get(&to.names()).filter(|it| it.0 != Entry::Directory)?.0.clone()
        }
        Change::Fifo => Entry::Special,
    };
    reach(model, &path, layer)?;
    if entry != Entry::Directory {
        model.retain(|at, _| !at.starts_with(&path));
    }
    model.insert(path, (entry, layer));
    Some(())
}

fn target(to: Place, is_absolute: bool) -> String {
    format!("{}/{}", if is_absolute { "" } else { ".." }, text(&to.names()))
}

fn pack(changes: &[(Place, Change)]) -> Vec<u8> {
    let mut layer = tar::Builder::new(Vec::new());
    for (place, change) in changes {
        let mut path = place.names();
        let mut content = Vec::new();
        let mut link = None;
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(EntryType::Regular);
        match *change {
            Change::Directory => header.set_entry_type(EntryType::Directory),
            Change::File(byte, length) => content = vec![byte; usize::from(length) % 9000],
            Change::Symlink(to, is_absolute) => {
                link = Some((EntryType::Symlink, target(to, is_absolute)));
            }
            Change::Link(to) => link = Some((EntryType::Link, text(&to.names()))),
            Change::Fifo => header.set_entry_type(EntryType::Fifo),
            Change::WhiteOut => _ = path.last_mut().unwrap().splice(..0, *b".wh."),
            Change::Opaque => path.push(b".wh..wh..opq".into()),
        }
        header.set_mode(0o755);
        header.set_size(content.len() as u64);
        match link {
            Some((kind, target)) => {
                header.set_entry_type(kind);
                layer.append_link(&mut header, text(&path), target).unwrap();
            }
            None => layer.append_data(&mut header, text(&path), &content[..]).unwrap(),
        }
    }
    layer.into_inner().unwrap()
}

libfuzzer_sys::fuzz_target!(|layers: [Vec<(Place, Change)>; 3]| {
    let directory = scratch();
    let mut model = Model::new();
    lay_out(directory.path(), &layers.each_ref().map(|changes| pack(changes)));
    let imported = import("oci", directory.path());
    let is_plain = layers.iter().enumerate().all(|(layer, changes)| {
        changes.iter().all(|(place, change)| apply(&mut model, *place, change, layer).is_some())
    });
    if is_plain {
        let expected = model.into_iter().map(|(path, (entry, _))| (path, entry));
        assert_eq!(imported.unwrap(), expected.collect());
    }
});
