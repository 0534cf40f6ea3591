// Every format, behind one reader and one writer.
#pragma once

#include "formats/format.hpp"

namespace optstate::detail {

struct Opened {
  Format format = Format::native;
  /// Tensors stay in their files, which stay open as long as they last. For a sharded checkpoint
  /// this is only its manifest, from which a ShardedSource goes on.
  Document document{};
  Location location{};
};

/// Tells the format by content. Throws an Error that says what else the path seems to hold.
Opened open_checkpoint(const Location& given, OptimizerDicts dicts = OptimizerDicts::to_tables);

/// A file that an index names, of any format that is one file.
Document read_part(const Location& directory, const std::string& name,
                   const std::shared_ptr<OpenFiles>& pool);

/// Whether a load failed because of its file's bytes, and changed nothing.
bool is_damage(const Error& error);

/// Of a checkpoint of optstate's own, sharded or not.
Labels labels_of(const Location& checkpoint);

/// Throws Error for a mode that the storage cannot serve.
void require_possible(LoadMode mode, const Location& location);

/// The format that is asked for, or else that of the extension. Nothing if neither names one.
std::optional<Format> format_for(const std::filesystem::path& path,
                                 FileFormat asked = FileFormat::automatic);

/// Throws Error, with paths, for tensors that no file can hold.
void require_plain_tensors(const Document& document);

/// Throws Error now for tensors that no file can hold. The result shares the document's tensors;
/// the checksums of any that are still in another file must have been verified. Ranks write a
/// sharded checkpoint together, with save_sharded(). Only optstate's own format stores `labels`.
Write writer_for(const Format& format, const Location& path, Document document, Labels labels = {});

}  // namespace optstate::detail
