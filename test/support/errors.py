"""Everything that an error could show."""

import pickle
import traceback


def all_text_of(error):
    texts = []
    while error is not None:
        texts += [*traceback.format_exception_only(error), repr(error), repr(pickle.dumps(vars(error)))]
        error = error.__cause__ or error.__context__
    return "\n".join(texts)
