#include "pipeline/rotation/record.hpp"

#include "formats/native/native.hpp"
#include "formats/registry.hpp"
#include "pipeline/rotation/step_names.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

constexpr const char* kAccounts = "checkpoints";
constexpr const char* kBranches = "branches";

Value value_of(const Account& account) {
  return Map{{"run", account.run},
             {"saved", account.is_saved},
             {"pending", account.is_pending},
             {"for_good", account.is_for_good},
             {"best_of", account.best_of},
             {"score", account.score ? Value(*account.score) : Value()},
             {"non_finite", account.non_finite},
             {"tolerated", account.tolerated}};
}

Account account_of(const Map& fields) {
  const auto* const score = fields.at("score").get_if<double>();
  return {.run = fields.at("run").as<std::string>(),
          .is_saved = fields.at("saved").as<bool>(),
          .is_pending = fields.at("pending").as<bool>(),
          .is_for_good = fields.at("for_good").as<bool>(),
          .best_of = fields.at("best_of").as<std::int64_t>(),
          .score = score != nullptr ? std::optional(*score) : std::nullopt,
          .non_finite = static_cast<NonFinite>(fields.at("non_finite").as<std::int64_t>()),
          .tolerated = static_cast<NonFinite>(fields.at("tolerated").as<std::int64_t>())};
}

DirectoryRecord record_in(const std::shared_ptr<Input>& file) {
  DirectoryRecord record;
  const Document document = read_native(file);
  const Entry* const entry = document.find(kAccounts);
  if (entry == nullptr || !std::holds_alternative<Value>(*entry))
    fail(Code::bad_format, "it is no record");
  for (const auto& [name, fields] : std::get<Value>(*entry).as<Map>()) {
    if (const auto generation = generation_named(key_text(name)))
      record.accounts[*generation] = account_of(fields.as<Map>());
  }
  if (const Value* const branches = std::get_if<Value>(document.find(kBranches))) {
    const Map& names = branches->as<Map>();
    record.branches = {names.at("current").as<std::string>(), names.at("next").as<std::string>()};
  }
  return record;
}

}  // namespace

std::optional<DirectoryRecord> read_record(const Location& directory) {
  // Bytes may have changed on their way, or a writer may have replaced it in a store.
  for (int attempts = 3; attempts > 0; --attempts) {
    try {
      DirectoryRecord record;
      naming_file(kRecordName, [&] {
        if (const auto file = (directory / kRecordName).open_if_there()) record = record_in(file);
      });
      return record;
    } catch (const Error& error) {
      if (!is_damage(error) && (error.code() != Code::busy || attempts == 1)) throw;
    }
  }
  return std::nullopt;
}

void write_record(const Location& directory, const DirectoryRecord& record) {
  Map accounts;
  for (const auto& [generation, account] : record.accounts)
    accounts.insert(name_of(generation), value_of(account));
  Document document;
  document.insert(kAccounts, Value(std::move(accounts)));
  if (const auto& [current, next] = record.branches; !current.empty())
    document.insert(kBranches, Value(Map{{"current", current}, {"next", next}}));
  const NativeImage image(document);
  const Location place = directory / kRecordName;
  try {
    image.replace(place, {});
  } catch (const Error& error) {
    if (error.code() != Code::unsupported) throw;
    // This store replaces no file. A kill in between loses the record, which only keeps too much.
    place.remove();
    image.replace(place, {});
  }
}

}  // namespace optstate::detail
