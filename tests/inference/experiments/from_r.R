# Writes from_r.json: Rscript from_r.R. The tests read that file, and need no R.
# Figures are from car (Fox, Weisberg and Price), and the data sets Soils and OBrienKaiser from
# carData, by the same authors. The other data are simulated here.
suppressMessages({library(car); library(jsonlite)})
options(contrasts = c("contr.sum", "contr.poly"))

criteria <- function(H, E, q, v) {
  roots <- Re(eigen(qr.coef(qr(E), H), symmetric = FALSE)$values)
  laws <- list(pillai = stats:::Pillai, wilks = stats:::Wilks, hotelling_lawley = stats:::HL, roy = stats:::Roy)
  lapply(laws, function(law) {
    found <- law(roots, q, v)
    c(found, pf(found[2], found[3], found[4], lower.tail = FALSE))
  })
}
rows <- function(table) lapply(split(unclass(table), row(table)), as.numeric) |> setNames(rownames(table))
tested <- function(named) named[names(named) != "(Intercept)"]

study <- function(x, formula, data, within = NULL, types = 2:3, pairs = NULL) {
  x <- as.matrix(x)
  found <- list(x = unname(x), formula = formula, data = data, within = within)
  # car tests type 3 with the covariates at 0, so their means are moved there.
  data[] <- lapply(data, function(one) if (is.factor(one)) one else one - mean(one))
  model <- lm(as.formula(paste("x ~", formula)), data)
  for (type in types) {
    table <- if (is.null(within)) Anova(model, type = type) else Anova(
      model, type = type, idata = within,
      idesign = as.formula(paste("~", paste(names(within), collapse = "*"))))
    each <- lapply(seq_along(table$terms), function(at) criteria(
      table$SSP[[at]], if (table$repeated) table$SSPE[[at]] else table$SSPE,
      table$df[[at]], table$error.df))
    found$anova[[as.character(type)]] <- tested(setNames(each, table$terms))
    found$univariate[[as.character(type)]] <- if (is.null(within)) {
      alone <- apply(x, 2, function(y) Anova(lm(as.formula(paste("y ~", formula)), data), type = type))
      lapply(c(f = "F value", pvalue = "Pr(>F)"), function(field) rows(
        sapply(alone, function(one) as.matrix(one)[names(tested(setNames(nm = table$terms))), field])))
    } else {
      alone <- suppressWarnings(summary(table, univariate = TRUE, multivariate = FALSE))
      list(table = tested(rows(alone$univariate.tests)), corrected = rows(alone$pval.adjustments))
    }
  }
  if (is.null(within)) {
    table <- summary(manova(model))
    terms <- setdiff(names(table$SS), "Residuals")
    found$anova[["1"]] <- setNames(lapply(terms, function(term) criteria(
      table$SS[[term]], table$SS$Residuals, table$stats[term, "Df"], df.residual(model))), terms)
  }
  for (factor in pairs) {
    # Every combination of the levels, with the covariates at their means.
    grid <- expand.grid(lapply(data, function(one) if (is.factor(one)) levels(one) else mean(one)))
    design <- model.matrix(delete.response(terms(model)), grid)
    repeated <- factor %in% names(within)
    labels <- if (repeated) within[[factor]] else grid[[factor]]
    each <- combn(sort(levels(labels)), 2, simplify = FALSE, function(pair) {
      signs <- (labels == pair[1]) - (labels == pair[2])
      P <- if (repeated) cbind(signs) else if (is.null(within)) diag(ncol(x)) else cbind(rep(1, ncol(x)))
      test <- linearHypothesis(model, if (repeated) colMeans(design) else colSums(signs * design), P = P)
      criteria(test$SSPH, test$SSPE, 1, test$df.residual)$pillai
    })
    found$pairs[[factor]] <- list(pillai = each, holm = p.adjust(sapply(each, `[`, 5), "holm"))
  }
  found
}

set.seed(1)
n <- 48
made <- data.frame(
  a = factor(sample(c("low", "mid", "top"), n, TRUE, c(0.5, 0.3, 0.2))),
  b = factor(sample(c("f", "m"), n, TRUE, c(0.6, 0.4))), age = round(rnorm(n, 40, 9)))
x <- round(matrix(rnorm(n * 4), n) + outer(made$age, 1:4) / 30 + (made$a == "top"), 2)
gap <- !(made$a == "top" & made$b == "m")
times <- data.frame(
  phase = factor(rep(c("pre", "post", "fup"), each = 5)), hour = factor(rep(1:5, 3)))
days <- data.frame(day = factor(1:4))
studies <- list(
  soils = study(Soils[6:14], "Block + Contour * Depth", Soils[c("Block", "Contour", "Depth")], pairs = "Contour"),
  obrien_kaiser = study(OBrienKaiser[3:17], "treatment * gender", as.data.frame(lapply(
    OBrienKaiser[1:2], function(one) factor(as.character(one)))), times, pairs = c("treatment", "phase")),
  unbalanced = study(x, "a * b + age", made, pairs = "a"),
  slopes = study(x, "age * a * b", made, pairs = "a"),
  nested = study(x, "a / b + age", made, pairs = "b"),
  repeated = study(x, "a * b + age", made, days, pairs = c("a", "day")),
  two_slopes = study(x, "b * age * mass", cbind(made, mass = 60 + (1:n * 7) %% 23), days, types = 3),
  small = study(x[, 1:3], "a", made["a"], data.frame(day = factor(1:3)), types = 3, pairs = "day"),
  one_group = study(x, "1", made, days, types = 3),
  empty_cell = study(x[gap, ], "a * b + age", made[gap, ], types = NULL))
write_json(studies, "from_r.json", digits = 14, dataframe = "columns", auto_unbox = TRUE, null = "null")
