"""Accuracy of the classifiers beside LDA, untuned: `python -m benchmarks.accuracy`."""

from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

from xcanon.estimators import NearestManifoldClassifier, PopulationDiscriminant

from .harness import table_row

DATA = ["iris", "wine", "breast_cancer", "digits"]
MODELS = [LinearDiscriminantAnalysis, NearestManifoldClassifier, PopulationDiscriminant]


def accuracy(model, name, repeats):
    """In per cent, by stratified 5-fold cross-validation."""
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=repeats, random_state=0)
    return 100 * cross_val_score(model(), x, y, cv=folds, error_score="raise").mean()


def main():
    print(table_row("Data", *(model.__name__ for model in MODELS)))
    print(table_row(*["---"] * (len(MODELS) + 1)))
    for name in DATA:
        scores = [accuracy(model, name, repeats=10) for model in MODELS]
        print(table_row(name, *(f"{score:.1f}" for score in scores)))


if __name__ == "__main__":
    main()
